"""`whimbrel info`."""

import platform
import shutil
import subprocess
from argparse import ArgumentParser, Namespace

from whimbrel.core.errors import SettingsError
from whimbrel.core.host import free_memory, usable_cores

_PACKAGES = ("whimbrel", "numpy", "tokenizers", "llguidance", "torch", "triton")


def add_arguments(parser: ArgumentParser) -> None:
    """This command takes none."""


def run(args: Namespace) -> None:
    """Show the instruction set, threads, memory, GPUs, fallbacks and versions."""
    from whimbrel.backends.cpu import instruction_set, instruction_sets

    rows = {
        "instruction set": f"{instruction_set()} (this CPU runs {', '.join(instruction_sets())})",
        "threads": str(usable_cores()),
        "free memory": f"{free_memory() / 2**30:.1f} GiB",
        "GPUs": "; ".join(_gpus()) or "none",
        "fallbacks": _fallbacks(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    for name, value in (rows | {name: _version(name) for name in _PACKAGES}).items():
        print(f"{name + ':':<17}{value}")


def _gpus() -> list[str]:
    """List the GPUs by asking the driver, which answers whether or not PyTorch is installed."""
    if (tool := shutil.which("nvidia-smi")) is None:
        return []
    query = [tool, "--query-gpu=name,memory.total", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ["the NVIDIA driver did not answer"]
    return listed.stdout.splitlines()


def _fallbacks() -> str:
    """The op families that the GPU's back end runs in plain PyTorch. The CPU's has none."""
    from whimbrel.loader.device import count_gpus, gpu_fallbacks

    try:
        names = gpu_fallbacks() if count_gpus() else []
    except (SettingsError, RuntimeError) as error:  # such as a GPU whose memory is all taken
        return f"unknown, since the GPU cannot be used: {str(error).splitlines()[0]}"
    return f"plain PyTorch runs {', '.join(names)} on the GPU" if names else "none"


def _version(package: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"

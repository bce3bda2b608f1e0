"""`whimbrel info`."""

import platform
import shutil
import subprocess
from argparse import ArgumentParser, Namespace
from contextlib import closing

from whimbrel.core.errors import SettingsError
from whimbrel.core.host import free_memory, usable_cores
from whimbrel.core.settings import EngineSettings
from whimbrel.loader.gpus import count_gpus, has_rocm

_LABEL_WIDTH = 17
_PACKAGES = ("whimbrel", "numpy", "tokenizers", "llguidance", "torch", "triton", "torch_npu")


def add_arguments(parser: ArgumentParser) -> None:
    meaning = "The device whose back end to describe, such as npu. Default: auto."
    parser.add_argument("--device", default="auto", metavar="NAME", help=meaning)


def run(args: Namespace) -> None:
    """Show the instruction set, threads, memory, GPUs, back end, fallbacks and versions."""
    from whimbrel.backends.cpu import instruction_set, instruction_sets

    rows = {
        "instruction set": f"{instruction_set()} (this CPU runs {', '.join(instruction_sets())})",
        "threads": str(usable_cores()),
        "free memory": f"{free_memory() / 2**30:.1f} GiB",
        "GPUs": "; ".join(_gpus()) or "none",
        **_backend(args.device),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    for name, value in (rows | {name: _version(name) for name in _PACKAGES}).items():
        print(f"{name + ':':<{_LABEL_WIDTH}}{value}")


def _gpus() -> list[str]:
    """List the GPUs with their memory. NVIDIA's driver answers whether or not PyTorch is there."""
    if has_rocm():
        import torch

        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return [f"{gpu.name}, {gpu.total_memory >> 20} MiB" for gpu in gpus]
    if (tool := shutil.which("nvidia-smi")) is None:
        return []
    query = [tool, "--query-gpu=name,memory.total", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ["the NVIDIA driver did not answer"]
    return listed.stdout.splitlines()


def _backend(device: str) -> dict[str, str]:
    """The back end that `device` gets, and the ops that it leaves to plain PyTorch."""
    from whimbrel.backends.cpu import CpuBackend
    from whimbrel.loader.device import open_device

    # `auto` would pass over a GPU that cannot be used, and here the reason is wanted.
    settings = EngineSettings(device="cuda" if device == "auto" and count_gpus() else device)
    try:
        ops = open_device(settings)
    except (SettingsError, RuntimeError) as error:  # such as a GPU whose memory is all taken
        if device != "auto":
            raise
        reason = f"unknown, since the GPU cannot be used: {str(error).splitlines()[0]}"
        return {"back end": CpuBackend.name, "fallbacks": reason}
    with closing(ops):
        where = "GPU" if ops.name == "cuda" else ops.name.upper()
        names = ", ".join(ops.fallbacks)
        rows = {
            "back end": f"{ops.name} ({ops.description})",
            "fallbacks": f"plain PyTorch runs {names} on the {where}" if names else "none",
        }
        if cases := getattr(ops, "partial_fallbacks", None):  # which depend on the model
            rows["and also for"] = f"\n{'':<{_LABEL_WIDTH}}".join(cases)
        return rows


def _version(package: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"

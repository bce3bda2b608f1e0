"""Finds this host's GPUs. NVIDIA's driver is asked itself, as PyTorch takes seconds to import."""

import ctypes
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_AMD_DRIVER = Path("/dev/kfd")


def has_rocm() -> bool:
    """Whether AMD's driver is there, and PyTorch is a build for it."""
    spec = _AMD_DRIVER.exists() and find_spec("torch")
    return bool(
        spec and Path(str(spec.origin)).with_name("lib").joinpath("libtorch_hip.so").exists()
    )


def count_gpus() -> int:
    """Count NVIDIA's GPUs, or AMD's if the first is of a kind for which there are kernels."""
    if has_rocm():
        import torch

        found = torch.cuda.device_count()
        facts: Any = found and torch.cuda.get_device_properties(0)
        return found if facts and facts.gcnArchName.startswith(("gfx942", "gfx950")) else 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def gpu_memory() -> int | None:
    """All the bytes of the first GPU, once it has been counted, or `None` if that is unknown."""
    if has_rocm():
        import torch

        return int(torch.cuda.get_device_properties(0).total_memory)
    total = ctypes.c_size_t(0)
    failed = ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(total), 0)
    return None if failed else total.value

"""Chooses the back end and the data type."""

import ctypes
import logging
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, cast

from whimbrel.checkpoint import Checkpoint
from whimbrel.core import host
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings
from whimbrel.models import find_model
from whimbrel.ops.backend import Backend

if TYPE_CHECKING:
    from whimbrel.backends.cuda import CudaBackend

logger = logging.getLogger(__name__)


class Memory(NamedTuple):
    """The bytes that a model may take."""

    size: int
    wording: str  # what follows that size in a message
    is_gpu: bool


def open_backend(settings: EngineSettings, checkpoint: Checkpoint, local_rank: int = 0) -> Backend:
    """Open the back end that `settings` ask for, and log the families on which it falls back.

    `local_rank` counts the ranks of this host, which take the GPUs in turn.
    """
    ops = _open(settings, checkpoint, local_rank)
    settings.check_dtype(ops.dtype.name)
    if ops.fallbacks:
        names = ", ".join(ops.fallbacks)
        logger.warning("the %s back end falls back on plain PyTorch for: %s", ops.name, names)
    return ops


def withheld_memory(settings: EngineSettings, ops: Backend) -> int:
    """The free bytes that `gpu_memory_utilization` leaves to others. Call it before loading."""
    if (share := settings.gpu_memory_utilization) is None:
        return 0
    if ops.name != "cuda":
        logger.info("gpu_memory_utilization is not needed: the model runs on the CPU")
        return 0
    return max(ops.free_memory() - int(share * cast("CudaBackend", ops).gpu.memory), 0)


def memory_at_most(settings: EngineSettings) -> Memory | None:
    """Bound the memory of the device that `settings` ask for, or return `None` if it is unknown.

    What is free on a GPU shows only in a context, which would itself take memory from the engine.
    """
    if settings.torch_device not in ("", "cpu"):
        return None
    needs_gpu = settings.device == "cuda" or settings.cpu_experts
    if (needs_gpu or (settings.device == "auto" and find_spec("triton"))) and count_gpus():
        total = ctypes.c_size_t(0)
        if ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(total), 0):
            return None
        return Memory(total.value, "is all that the GPU has", is_gpu=True)
    return None if needs_gpu else Memory(host.free_memory(), "is free (CPU)", is_gpu=False)


def gpu_fallbacks() -> list[str]:
    """The op families for which the CUDA back end runs plain PyTorch on this machine's GPU."""
    return _open_gpu(EngineSettings(device="cuda"), "bfloat16", 0).fallbacks


def _open(settings: EngineSettings, checkpoint: Checkpoint, local_rank: int) -> Backend:
    dtype = weight_dtype(settings, checkpoint)
    if settings.torch_device:
        return _open_torch(settings, _activation_dtype(settings, checkpoint))
    if settings.device == "cuda" or settings.cpu_experts or settings.attention_backend != "auto":
        return _open_gpu(settings, _activation_dtype(settings, checkpoint), local_rank)
    if settings.device == "auto" and count_gpus():
        gpu_dtype = _activation_dtype(settings, checkpoint)
        try:
            return _open_gpu(settings, gpu_dtype, local_rank)
        except SettingsError as error:
            logger.warning("running on the CPU, because %s", error)
    if settings.device == "reference":
        from whimbrel.backends.reference import ReferenceBackend

        return ReferenceBackend(dtype)
    return _open_cpu(settings, dtype)


def count_gpus() -> int:
    """Count NVIDIA GPUs through their driver, since importing PyTorch would take seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def _open_cpu(settings: EngineSettings, dtype: str) -> Backend:
    from whimbrel.backends.cpu import CpuBackend

    return CpuBackend(dtype, settings.threads)


def _open_torch(settings: EngineSettings, dtype: str) -> Backend:
    try:
        from whimbrel.backends.pytorch import TorchBackend
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"device {settings.device} needs the package {error.name}: pip install torch"
        ) from error
    return TorchBackend(dtype, settings.torch_device, settings.threads)


def _open_gpu(settings: EngineSettings, dtype: str, local_rank: int) -> Backend:
    if not count_gpus():
        flag = "cpu_experts" if settings.cpu_experts else "attention_backend"
        asker = "device is cuda" if settings.device == "cuda" else f"{flag} needs a GPU"
        raise SettingsError(f"{asker}, but no NVIDIA GPU with a working driver is visible")
    try:
        from whimbrel.backends.cuda import CudaBackend
        from whimbrel.backends.cuda.gpu import Gpu
    except ModuleNotFoundError as error:
        raise SettingsError(
            f'the GPU needs the package {error.name}: pip install "whimbrel[cuda]"'
        ) from error
    gpu = Gpu.current(local_rank % count_gpus() if settings.tp > 1 else None)
    cpu = _open_cpu(settings, dtype) if settings.cpu_experts else None
    return CudaBackend(dtype, settings.attention_backend, gpu, cpu)


def weight_dtype(settings: EngineSettings, checkpoint: Checkpoint) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if stored in ("bfloat16", "float16"):
        return str(stored)
    # Float32 would put quantised weights on the slow, exact path, which has to be asked for.
    quantized = settings.quantization or checkpoint.is_quantized
    return "float32" if stored == "float32" and not quantized else "bfloat16"


def _activation_dtype(settings: EngineSettings, checkpoint: Checkpoint) -> str:
    """The type for a back end that keeps activations in it too, as CUDA and PyTorch do."""
    dtype = weight_dtype(settings, checkpoint)
    if dtype != "float16" or not find_model(checkpoint.config).overflows_float16:
        return dtype
    if settings.dtype == "float16":
        raise SettingsError("this model's activations pass float16's range: use dtype bfloat16")
    return "bfloat16"

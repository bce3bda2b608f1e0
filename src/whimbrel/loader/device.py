"""Chooses the back end and the data type."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, cast

from whimbrel.checkpoint import Checkpoint
from whimbrel.core import host
from whimbrel.core.errors import SettingsError
from whimbrel.core.extras import require_extra
from whimbrel.core.settings import EngineSettings
from whimbrel.loader.gpus import count_gpus, gpu_memory
from whimbrel.models import find_model
from whimbrel.ops.backend import Backend

if TYPE_CHECKING:
    from whimbrel.backends.cuda import CudaBackend
    from whimbrel.backends.pytorch import TorchBackend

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
    activations = partial(_activation_dtype, settings, checkpoint)
    ops = _open(settings, weight_dtype(settings, checkpoint), activations, local_rank)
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
        total = gpu_memory()
        return Memory(total, "is all that the GPU has", is_gpu=True) if total else None
    return None if needs_gpu else Memory(host.free_memory(), "is free (CPU)", is_gpu=False)


def open_device(settings: EngineSettings) -> Backend:
    """Open the back end that `settings` ask for with no model, to describe it."""
    return _open(settings, "bfloat16", lambda: "bfloat16", 0)


def _open(
    settings: EngineSettings, dtype: str, activation_dtype: Callable[[], str], local_rank: int
) -> Backend:
    if settings.torch_device:
        return _open_torch(settings, activation_dtype())
    if settings.device == "cuda" or settings.cpu_experts or settings.attention_backend != "auto":
        return _open_gpu(settings, activation_dtype(), local_rank)
    if settings.device == "auto" and count_gpus():
        gpu_dtype = activation_dtype()
        try:
            return _open_gpu(settings, gpu_dtype, local_rank)
        except SettingsError as error:
            logger.warning("running on the CPU, because %s", error)
    if settings.device == "reference":
        from whimbrel.backends.reference import ReferenceBackend

        return ReferenceBackend(dtype)
    return _open_cpu(settings, dtype)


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
    except RuntimeError as error:  # PyTorch imports its installed extensions, such as torch_npu
        cause = _first_line(error.__cause__ or error)
        raise SettingsError(f"PyTorch cannot load its extension for a device: {cause}") from error
    kind = _npu_backend() if settings.device.startswith("npu") else TorchBackend
    return kind(dtype, settings.torch_device, settings.threads)


def _npu_backend() -> "type[TorchBackend]":
    require_extra("torch-npu", "device npu")
    try:
        from whimbrel.backends.npu import NpuBackend
    except (ImportError, OSError, RuntimeError) as error:
        raise SettingsError(
            f"torch_npu cannot be loaded: {_first_line(error)}. It needs Ascend's CANN toolkit, "
            "and the CPU build of PyTorch in its own version"
        ) from error
    return NpuBackend


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Looking for garbage takes a fifth of the time of importing PyTorch, and finds little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _open_gpu(settings: EngineSettings, dtype: str, local_rank: int) -> Backend:
    if not count_gpus():
        flag = "cpu_experts" if settings.cpu_experts else "attention_backend"
        asker = "device is cuda" if settings.device == "cuda" else f"{flag} needs a GPU"
        raise SettingsError(
            f"{asker}, but no NVIDIA GPU with a working driver is visible, nor AMD's gfx942 or "
            "gfx950 with a ROCm build of PyTorch"
        )
    try:
        with _collector_paused():
            from whimbrel.backends.cuda import CudaBackend
            from whimbrel.backends.cuda.gpu import Gpu
    except ModuleNotFoundError as error:
        raise SettingsError(
            f'the GPU needs the package {error.name}: pip install "whimbrel[cuda]"'
        ) from error
    gpu = Gpu.current(local_rank % count_gpus() if settings.tp > 1 else None)
    gpu = replace(gpu, deterministic=settings.deterministic)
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

"""Checks a caller's arrays or tensors, and converts them for a back end and back."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Self

import numpy as np

from whimbrel.ops.backend import Backend
from whimbrel.ops.tensor import BFLOAT16, FLOAT8, Array, Tensor

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int32", "int64")

_NOT_IN_NUMPY = (BFLOAT16.name, FLOAT8.name)
_lock = threading.Lock()  # a back end serves one thread at a time


class Device(ExitStack):
    """Holds a device's back end, as `ops`, and its lock for the length of a `with` block."""

    def __init__(self, device: str, activations: str = "float32") -> None:
        super().__init__()
        self._device, self.on_gpu = device, device != "cpu"
        self._activations = activations if self.on_gpu else "float32"

    def __enter__(self) -> Self:
        with ExitStack() as entered:
            entered.enter_context(_lock)
            if self.on_gpu:
                entered.enter_context(sys.modules["torch"].cuda.device(self._device))
            self.ops = _backend(self._device, self._activations)
            self.push(entered.pop_all())
        return self

    def convert(self, tensor: Tensor, dtype: str | None = None) -> Tensor:
        """Make a contiguous back-end tensor of `dtype`, by default that of activations."""
        dtype = dtype or self._activations
        if self.on_gpu:
            return tensor.detach().to(getattr(sys.modules["torch"], dtype)).contiguous()
        return np.require(to_numpy(tensor), dtype, ["C", "A"])

    def view(self, tensor: Tensor, dtype: str | None = None) -> Tensor:
        """View the same memory as a back-end tensor, with its bytes read as `dtype`."""
        own = tensor.detach() if self.on_gpu else to_numpy(tensor)
        return own if dtype is None else _view(own, dtype)

    def export(self, result: Tensor, like: Tensor, dtype: str | None = None) -> Tensor:
        """Return `result` as an array or a PyTorch tensor, whichever `like` is.

        Bytes are read as `dtype`, and any other type is converted to it.
        """
        if not (self.on_gpu or isinstance(like, np.ndarray)):
            result = sys.modules["torch"].from_numpy(result)
        if dtype in (None, type_of(result)):
            return result
        if type_of(result) == "uint8":
            return _view(result, dtype)
        return result.astype(dtype) if isinstance(result, np.ndarray) else result.to(like.dtype)

    def require(self, holds: Callable[[], Tensor], problem: str) -> None:
        """Raise `problem` unless all of `holds()` is true.

        The check waits for a GPU, so it is skipped while a CUDA graph is captured.
        """
        capturing = self.on_gpu and sys.modules["torch"].cuda.is_current_stream_capturing()
        if not (capturing or holds().all()):
            raise ValueError(problem)


@cache
def _backend(device: str, activations: str) -> Backend:
    if device == "cpu":
        from whimbrel.backends.cpu import CpuBackend

        return CpuBackend("bfloat16")  # any type but float32 selects the integer kernels
    from whimbrel.backends.cuda import CudaBackend

    return CudaBackend(activations)


def _view(tensor: Tensor, dtype: str) -> Tensor:
    return tensor.view(
        dtype if isinstance(tensor, np.ndarray) else getattr(sys.modules["torch"], dtype)
    )


def device_of(name: str, tensor: object) -> str:
    if isinstance(tensor, np.ndarray):
        return "cpu"
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be an array or a tensor, not {type(tensor).__name__}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}, for which there are no kernels")
    return str(tensor.device)


def type_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def check(
    name: str,
    tensor: Tensor,
    device: str,
    types: tuple[str, ...],
    shape: tuple[int | None, ...],
    *,
    packed: int = 0,
) -> None:
    """Check an argument's device, type and shape.

    `None` in `shape` stands for any size. The last `packed` axes must be contiguous.
    """
    if (found := device_of(name, tensor)) != device:
        raise ValueError(f"{name} is on {found}, but the other arguments are on {device}")
    if type_of(tensor) not in types:
        raise TypeError(f"{name} must be {' or '.join(types)}, not {type_of(tensor)}")
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim != len(shape) or any(wanted not in (None, size) for size, wanted in sizes):
        needed = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, not [{needed}]")
    if packed and 0 not in tensor.shape:
        inner = tensor[(0,) * (tensor.ndim - packed)]
        if not (
            inner.flags.c_contiguous if isinstance(inner, np.ndarray) else inner.is_contiguous()
        ):
            where = "" if packed == tensor.ndim else f" along its last {packed} axes"
            raise ValueError(f"{name} must be contiguous{where}")


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= value < 2**28:
        raise ValueError(f"{name} must be at least {least} and below 2^28, not {value}")


def to_numpy(tensor: Tensor) -> Array:
    if isinstance(tensor, np.ndarray):
        return tensor
    if (kind := type_of(tensor)) in _NOT_IN_NUMPY:
        return to_numpy(_view(tensor.detach(), f"int{8 * tensor.itemsize}")).view(kind)
    array: Array = tensor.numpy(force=True)
    return array

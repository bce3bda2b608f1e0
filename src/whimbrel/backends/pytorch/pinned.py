"""Large buffers of pinned host memory, for the weights of a sleeping GPU.

PyTorch pins small pages on one thread, at about 2 GB/s. This takes huge pages, on all threads.
"""

import mmap
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from whimbrel.ops.tensor import Array

_PIECE = 2**22  # bytes that one thread touches at a time
_ALL_GPUS = 1  # cudaHostRegisterPortable
_idle: defaultdict[int, list[Array]] = defaultdict(list)  # by size; they stay pinned for next time


def pinned_bytes(size: int) -> Tensor:
    """Uint8 `[size]`. Copies to and from it must have ended before it is dropped."""
    if size < _PIECE:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    buffer = _idle[size].pop() if _idle[size] else _pin(size)
    weakref.finalize(tensor := torch.from_numpy(buffer), _idle[size].append, buffer)
    return tensor


def _pin(size: int) -> Array:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)  # or a trainer's data loaders would each copy it
    with suppress(OSError):  # only advice, which a kernel without huge pages refuses
        memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = np.frombuffer(memory, np.uint8)
    with ThreadPoolExecutor() as threads:
        for start in range(0, size, _PIECE):
            threads.submit(buffer[start : start + _PIECE : mmap.PAGESIZE].fill, 0)
    if error := int(torch.cuda.cudart().cudaHostRegister(buffer.ctypes.data, size, _ALL_GPUS)):
        with suppress(RuntimeError):  # CUDA reports it once more, to the next launch
            torch.zeros(1, device="cuda")
        raise MemoryError(f"host memory cannot be pinned: {torch.cuda.CudaError(error)}")
    return buffer

"""What the CPU and reference back ends share: tensors that are NumPy arrays."""

import ctypes
import math
import mmap
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from whimbrel.core import host
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.backend import Backend
from whimbrel.ops.tensor import Array

_LINE = 64  # bytes
_CACHE_SHARE = 0.5  # of the free memory; the machine has other work too


class HostBackend(Backend):
    """A back end whose tensors are NumPy arrays, with activations in float32."""

    page_size = 32
    step_tokens = 512
    max_num_seqs = 64
    free_rows = 4
    releases_in_place = True

    @property
    def activation_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.zeros(shape, dtype)

    def upload(self, array: Array) -> Array:
        return np.array(array, order="C")

    def write(self, tensor: Array, array: Array) -> None:
        tensor[...] = array

    def read(self, tensor: Array) -> Callable[[], Array]:
        copy = tensor.copy()
        return lambda: copy

    def view(self, tensor: Array, shape: tuple[int, ...]) -> Array:
        return tensor.reshape(shape, copy=False)

    def recorded_size(self, requests: int) -> int | None:
        return requests

    def free_memory(self) -> int:
        return host.free_memory(mapped=self.mapped_bytes)

    def cache_memory(self, largest_step: Callable[[], object]) -> int:
        return int(self.free_memory() * _CACHE_SHARE)

    def page_bytes(self, cache: Any, pages: int) -> Array:
        (memory,) = self._arrays_of(cache)
        return self.view(memory, (pages, -1)).view(np.uint8)

    def read_pages(
        self, caches: Sequence[Array], pages: Sequence[int]
    ) -> list[Callable[[], Array]]:
        empty = np.empty(0, np.uint8)  # for a group that has no caches
        copies = (np.concatenate([empty, *(cache[page] for cache in caches)]) for page in pages)
        return [partial(np.asarray, copy) for copy in copies]

    def write_pages(
        self, caches: Sequence[Array], pages: Sequence[int], data: Sequence[Array]
    ) -> None:
        for page, joined in zip(pages, data, strict=True):
            end = 0
            for cache in caches:
                start, end = end, end + cache.shape[1]
                cache[page] = joined[start:end]

    def release(self, held: Any, *, keep: bool) -> Callable[[], None]:
        if not keep:
            for array in self._arrays_of(held):
                give_back(array)
        return lambda: None

    @abstractmethod
    def _arrays_of(self, held: Any) -> list[Array]:
        """The memory of packed weights or of a cache."""


def give_back(array: Array) -> None:
    """Return the whole pages of a contiguous array to the system. They then read as zeros."""
    assert array.flags.forc
    start = array.ctypes.data + -array.ctypes.data % mmap.PAGESIZE
    size = (array.ctypes.data + array.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def allocate_rows(spec: CacheSpec, pages: int, page_size: int) -> Array:
    """Allocate a cache `[pages, entries, width]` of plain vectors, such as latents.

    It starts on a cache line. NumPy's own arrays do not, so each vector load would span two.
    """
    shape = pages, spec.page_entries(page_size), *spec.entry_shape
    memory = np.zeros(math.prod(shape) * np.dtype(spec.dtype).itemsize + _LINE, np.uint8)
    return np.ndarray(shape, spec.dtype, memory, offset=-memory.ctypes.data % _LINE)

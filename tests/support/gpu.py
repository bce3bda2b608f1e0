"""The GPU back end on whatever there is: a GPU, or else Triton's interpreter."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from whimbrel.backends.cuda import CudaBackend
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.pytorch import TorchBackend
from whimbrel.backends.pytorch.arrays import as_array
from whimbrel.loader.gpus import count_gpus
from whimbrel.ops.batch import Batch

HAS_GPU = count_gpus() > 0
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

# The interpreter has no bfloat16 arithmetic.
DTYPES = ["bfloat16", "float16", "float32"] if HAS_GPU else ["float16", "float32"]
HALF = DTYPES[0]
_TOLERANCE = {"bfloat16": 2e-2, "float16": 2.5e-3, "float32": 2e-5}


def on_gpu(*values):
    """Parameters that are too large for the interpreter."""
    return pytest.param(*values, marks=needs_gpu)


class HostOnlyBackend(CudaBackend):
    """The same ops over host memory, without streams or graphs."""

    def write(self, tensor, array):
        if not tensor.is_meta:
            as_array(tensor)[...] = array

    def read(self, tensor):
        copy = as_array(tensor.clone())
        return lambda: copy

    read_pages, write_pages = TorchBackend.read_pages, TorchBackend.write_pages

    def free_memory(self):
        return 2**30

    def cache_memory(self, largest_step):
        return 2**22

    def record(self, step):
        return step

    def synchronize(self):
        pass

    def close(self):
        pass


@cache
def _mend_interpreter():
    """Triton's interpreter sets itself up again at every call, which takes most of its time, and
    in version 3.6 it reads loop bounds in a way that NumPy 2.4 refuses.
    """
    for function in (tl.sum, pdl.wait):  # which see `triton.language` under its two names
        interpreter._patch_lang(function.fn)
    interpreter._patch_lang = lambda _: SimpleNamespace(restore=lambda: None)
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())


def open_gpu(dtype, attention_backend="auto", host=None, deterministic=False):
    if HAS_GPU:
        gpu = replace(Gpu.current(), deterministic=deterministic)
        return CudaBackend(dtype, attention_backend, gpu, host)
    _mend_interpreter()
    gpu = Gpu("Triton's interpreter", torch.device("cpu"), 0, 4, 2**30, 2**16, deterministic)
    return HostOnlyBackend(dtype, attention_backend, gpu, host)


def normal(ops, *shape, seed=0):
    """Random activations: exactly the same values on the device, and in float32 on the host."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    values = values.astype(ops.dtype)
    return ops.upload(values), values.astype(np.float32)


def strided(ops, *shape, seed=0):
    """As `normal`, but some columns of wider rows."""
    device, host = normal(ops, shape[0], int(np.prod(shape[1:])) + 32, seed=seed)
    return device[:, 16:-16].view(shape), host[:, 16:-16].reshape(shape)


def assert_close(ops, tensor, expected, slack=1):
    """Within rounding of `expected`, relative to each value and to the typical one."""
    actual, tolerance = ops.read(tensor)().astype(np.float32), slack * _TOLERANCE[ops.dtype.name]
    assert actual.shape == expected.shape
    typical = np.sqrt(np.mean(np.square(expected))) if expected.size else 0
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * typical, equal_nan=False)


def paged_batch(ops, requests, masks=None):
    """For (cached, new) token counts, on shuffled pages. `ops` may be any back end."""
    size = ops.page_size
    lengths = [cached + new for cached, new in requests]
    counts = [new for _, new in requests]
    ends = np.cumsum([0] + [-(-length // size) for length in lengths])
    pages = 1 + np.random.default_rng(0).permutation(ends[-1])
    page_starts = np.append(ends[-1] - ends[1:], 0)  # the last request's table comes first
    positions = np.concatenate([np.arange(a, a + b) for a, b in requests] or [np.arange(0)])
    slots = pages[np.repeat(page_starts[:-1], counts) + positions // size] * size + positions % size
    columns = positions * 0, positions, slots, np.cumsum([0, *counts]), lengths, page_starts, pages
    return Batch(
        *(ops.upload(np.array(column, np.int32)) for column in columns),
        output_rows=None,
        decodes=next((i for i, count in enumerate(counts) if count > 1), len(counts)),
        max_queries=max(counts, default=0),
        max_keys=max(lengths, default=0),
        masks=None if masks is None else ops.upload(np.array(masks, np.int32)),
    )

"""Packs a GPU's matrices so that those in calibrated int4 can be rounded once the model is built.

The sample runs on the GPU, and the host's cores round each matrix for the inputs that it gets.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.packing import Matrix, Packer, allocating_weights
from whimbrel.backends.pytorch.arrays import as_array
from whimbrel.core.settings import Quantization
from whimbrel.ops.backend import Backend
from whimbrel.ops.deferred import (
    ROTATED_BLOCK,
    UNCALIBRATED_SCALE,
    DeferredRounding,
    Rounder,
    Unrounded,
    with_first,
)
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Dense, TwoLevel, Weight


def open_rounding(gpu: Gpu, dtype: torch.dtype, host: Backend | None) -> DeferredRounding:
    """Start putting off calibrated matrices. One sample also serves the experts on a `host`."""
    deferred = (host and host.defer_rounding(calibrates=True)) or DeferredRounding()
    arithmetic = gpu.name, gpu.deterministic, dtype, torch.__version__, triton.__version__
    deferred.open(arithmetic, calibrates=True)
    deferred.guard = partial(allocating_weights, gpu)
    return deferred


def pack(
    gpu: Gpu,
    dtype: torch.dtype,
    deferred: DeferredRounding,
    count: int,
    matrices: Iterable[Sequence[Weight]],
    quantization: Quantization | None,
) -> Matrix:
    """Pack `count` matrices. Plain rounding is too quick on a GPU to be put off or cached."""
    packer, (first, matrices) = Packer(gpu.device, dtype, quantization), with_first(matrices)
    with allocating_weights(gpu):
        if not deferred.calibrates(first, quantization):
            return packer.stack(count, matrices)
        scales = gpu.empty(count, first[0].shape[1], dtype=torch.bfloat16)
        matrix = replace(
            packer.allocate(count, first), input_scales=scales.fill_(UNCALIBRATED_SCALE)
        )
    deferred.add(_Unrounded(packer, matrix), count, matrices)
    return matrix


def floats_on_host(x: Tensor) -> Array:
    """Copy `x` to the host, as float32. This waits for the GPU."""
    return as_array(x.float().contiguous().cpu())


@dataclass
class _Unrounded(Unrounded):
    packer: Packer
    matrix: Matrix

    is_calibrated = True

    def write_plainly(self, expert: int, row: int, part: Array) -> None:
        self.packer.overwrite(self.matrix, expert, row, Dense(part))

    def write_calibrated(self, expert: int, parts: dict[int, Array], rounder: Rounder) -> None:
        assert self.matrix.input_scales is not None
        blocks = rounder.input_scales.astype(np.float32).reshape(-1, ROTATED_BLOCK)
        headroom = _headroom(blocks)
        for row, part in parts.items():
            rounded = rounder(part)
            assert isinstance(rounded.scales, TwoLevel) and isinstance(rounded.offsets, TwoLevel)
            scales, offsets = (it.expand() * headroom for it in (rounded.scales, rounded.offsets))
            rounded = replace(rounded, scales=scales, offsets=offsets)
            self.packer.overwrite(self.matrix, expert, row, rounded)
        scales = (blocks / headroom[:, None]).reshape(-1)
        # This copy waits for those of the codes, which the next kernel may read before it waits.
        self.matrix.input_scales[expert].copy_(torch.from_numpy(scales).to(torch.bfloat16))

    def write_bias(self, expert: int, row: int, bias: Array) -> None:
        assert self.matrix.bias is not None
        self.matrix.bias[expert, row : row + len(bias)].copy_(torch.from_numpy(bias))

    def buffers(self) -> list[Tensor]:
        return [it.view(-1).view(torch.uint8) for it in self.matrix.tensors.values()]

    def adopt(self, buffers: Iterator[Array]) -> None:
        for own in self.buffers():
            own.copy_(torch.from_numpy(next(buffers)))


def _headroom(input_scales: Array) -> Array:
    """The power of two that moves from each block of `[blocks, 64]` to its weights' scales.

    A block's scales then sum to less than 1, so no rotated input exceeds the largest one before it,
    and none overflows float16.
    """
    _, exponents = np.frexp(np.abs(input_scales).sum(axis=1))
    return np.asarray(2.0**exponents, np.float32)

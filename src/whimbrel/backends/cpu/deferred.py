"""Packs a CPU's matrices so that they can be rounded once the model is built."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from whimbrel import _native
from whimbrel.backends.cpu.packing import Packer
from whimbrel.core.settings import Quantization
from whimbrel.ops.deferred import (
    UNCALIBRATED_SCALE,
    DeferredRounding,
    Rounder,
    Unrounded,
    with_first,
)
from whimbrel.ops.tensor import BFLOAT16, Array
from whimbrel.ops.weights import Dense, Weight


class DeferringPacker(Packer):
    """A packer that, while `deferred` is open, puts off rounding what it can read again."""

    def __init__(self, cpu: _native.Cpu, dtype: np.dtype[Any]) -> None:
        super().__init__(cpu, dtype)
        self.deferred = DeferredRounding()

    def pack(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        gated: bool,
        quantization: Quantization | None,
    ) -> _native.Matrix:
        if not (self.deferred.is_open and quantization):
            return super().pack(count, experts, gated, quantization)
        first, experts = with_first(experts)
        if not self.deferred.takes(first, quantization):
            return super().pack(count, experts, gated, quantization)

        matrix, scales = self.allocate_rounded(count, first, gated, quantization), None
        if self.deferred.calibrates(first, quantization):
            scales = np.full((count, matrix.columns), UNCALIBRATED_SCALE, BFLOAT16)
            matrix.set_input_scales(scales.view(np.uint16))
            self.nbytes += scales.nbytes
        self.deferred.add(_Unrounded(self, matrix, quantization, scales), count, experts)
        return matrix


@dataclass
class _Unrounded(Unrounded):
    packer: Packer
    matrix: _native.Matrix
    scheme: Quantization
    input_scales: Array | None  # BF16 [experts, columns], which the matrix reads

    def __post_init__(self) -> None:
        self.is_calibrated = self.input_scales is not None

    def write_plainly(self, expert: int, row: int, part: Array) -> None:
        self.packer.overwrite(self.matrix, expert, row, Dense(part), self.scheme)

    def write_calibrated(self, expert: int, parts: dict[int, Array], rounder: Rounder) -> None:
        assert self.input_scales is not None
        self.input_scales[expert] = rounder.input_scales
        for row, part in parts.items():
            self.packer.overwrite(self.matrix, expert, row, rounder(part), None)

    def write_bias(self, expert: int, row: int, bias: Array) -> None:
        self.packer.overwrite_bias(self.matrix, expert, row, bias)

    def buffers(self) -> list[Array]:
        arrays = self.matrix.bytes(), self.input_scales
        return [it.view(np.uint8).reshape(-1) for it in arrays if it is not None]

    def adopt(self, buffers: Iterator[Array]) -> None:
        self.matrix.set_bytes(next(buffers))
        if (scales := self.input_scales) is not None:
            scales[...] = next(buffers).view(BFLOAT16).reshape(scales.shape)

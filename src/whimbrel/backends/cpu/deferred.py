"""Packs a CPU's matrices so that they can be rounded once the model is built."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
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
    calibrated_weight,
    with_first,
)
from whimbrel.ops.tensor import BFLOAT16, Array
from whimbrel.ops.weights import Dense, GroupedInt, Weight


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

        calibrates = self.deferred.calibrates(first, quantization)
        plainly = self._as_calibrated if calibrates else partial(self.quantize, scheme=quantization)
        matrix, scales = self.allocate_rounded(count, first, gated, plainly), None
        if calibrates:
            scales = np.full((count, matrix.columns), UNCALIBRATED_SCALE, BFLOAT16)
            matrix.set_input_scales(scales.view(np.uint16))
            self.nbytes += scales.nbytes
        self.deferred.add(_Unrounded(self, matrix, plainly, scales), count, experts)
        return matrix

    def _as_calibrated(self, weight: Dense) -> GroupedInt:
        """Round to int4 plainly, and then the scales to the integers of the calibrated format."""
        plain = self.quantize(weight, "int4")
        assert isinstance(plain, GroupedInt)
        steps, zeros = np.asarray(plain.scales, np.float32), np.asarray(plain.zeros, np.float32)
        # With room to round a scale up, so that every weight stays a byte.
        units = (steps * np.maximum(zeros, 15 - zeros)).max(axis=1, keepdims=True) / 119
        scales = np.rint(steps / units)
        offsets = scales * (8 - zeros)
        return calibrated_weight(
            plain.codes, scales.astype(np.int8), offsets.astype(np.int8), units
        )


@dataclass
class _Unrounded(Unrounded):
    packer: Packer
    matrix: _native.Matrix
    plainly: Callable[[Dense], Weight]
    input_scales: Array | None  # BF16 [experts, columns], which the matrix reads

    def __post_init__(self) -> None:
        self.is_calibrated = self.input_scales is not None

    def write_plainly(self, expert: int, row: int, part: Array) -> None:
        self.packer.overwrite(self.matrix, expert, row, self.plainly(Dense(part)), None)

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

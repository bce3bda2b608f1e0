"""Copies, sums and scales of rows on the C++ kernels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from whimbrel import _native
from whimbrel.ops.tensor import Array, TensorOps


@dataclass
class CpuTensor(TensorOps):
    native: _native.Cpu

    def scratch(self, rows: int, width: int, dtype: DTypeLike | None = None) -> Array:
        return self.native.scratch(rows, width).view(dtype or np.float32)

    def take_rows(self, x: Array, rows: Array) -> Array:
        return self.native.take_rows(x, rows)

    def put_rows(self, x: Array, target: Array, rows: Array | None = None) -> None:
        self.native.put_rows(x, target, rows)

    def add(self, x: Array, total: Array) -> None:
        self.native.add(x, total)

    def scale_rows(self, x: Array, factors: Array) -> Array:
        return self.native.scale_rows(x, factors)

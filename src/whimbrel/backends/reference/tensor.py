"""Copies, sums and scales of rows in NumPy."""

import numpy as np
from numpy.typing import DTypeLike

from whimbrel.ops.tensor import Array, TensorOps


class ReferenceTensor(TensorOps):
    def scratch(self, rows: int, width: int, dtype: DTypeLike | None = None) -> Array:
        return np.empty((rows, width), dtype or np.float32)

    def take_rows(self, x: Array, rows: Array) -> Array:
        taken: Array = x[rows]
        return taken

    def put_rows(self, x: Array, target: Array, rows: Array | None = None) -> None:
        target[slice(None) if rows is None else rows] = x

    def add(self, x: Array, total: Array) -> None:
        total += x

    def scale_rows(self, x: Array, factors: Array) -> Array:
        scaled: Array = x * factors
        return scaled

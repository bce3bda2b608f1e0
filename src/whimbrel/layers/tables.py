"""Tables with a row for each position, such as RoPE's, which are filled only as far as needed."""

from collections.abc import Callable, Hashable

import numpy as np

from whimbrel.ops.backend import Backend
from whimbrel.ops.tensor import Array, Tensor

_STRIDE = 4096  # positions that are filled at a time

Rows = Callable[[Array], Array]
"""Computes a table's rows `[n, ...]` from float32 positions `[n]`."""


class Tables:
    """A model's position tables, filled as the context grows.

    Filling millions of positions would cost seconds at every start.
    """

    def __init__(self) -> None:
        self._tables: dict[Hashable, tuple[Backend, Tensor, Rows]] = {}
        self._filled = 0

    def get(self, key: Hashable, ops: Backend, positions: int, rows: Rows) -> Tensor:
        """Return the float32 table `[positions, ...]` for `key`, allocating it on first use."""
        if key not in self._tables:
            shape = positions, *rows(np.zeros(1, np.float32)).shape[1:]
            self._tables[key] = ops, ops.zeros(shape, np.float32), rows
            self._filled = 0
        return self._tables[key][1]

    def reach(self, positions: int) -> None:
        """Fill at least the first `positions` rows."""
        if positions > self._filled:
            start, self._filled = self._filled, positions + -positions % _STRIDE
            for ops, table, rows in self._tables.values():
                end = min(self._filled, table.shape[0])
                ops.write(table[start:end], rows(np.arange(start, end, dtype=np.float32)))

"""What each expert of a layer gets from a calibration sample."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from whimbrel.ops.deferred import DeferredRounding
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Packed

_GUESTS = 128  # tokens that an expert is given beside its own, of which it may have none
_GUEST_IMPORTANCE = 0.5  # of the mean of a routed token's


@dataclass
class ExpertInputs:
    """The arguments of one call of `experts`, on the host."""

    x: Array
    weights: Array
    ids: Array
    activate: Callable[[Array, int], Array]  # gives some rows of `x` an expert's hidden values

    def calibrate(self, deferred: DeferredRounding, gate_up: Packed, down: Packed) -> None:
        for stack, inputs in (gate_up, self._of_gate_up), (down, self._of_down):
            if deferred.awaits(stack):
                deferred.calibrate(stack, inputs)

    def _of_gate_up(self, expert: int) -> tuple[Array, Array]:
        squares = np.square(self.weights)
        importance = np.where(self.ids == expert, squares, 0).sum(axis=1)
        mean = squares.sum() / max(squares.size, 1)  # a rank may be sent no rows
        importance[:: max(len(self.x) // _GUESTS, 1)] += _GUEST_IMPORTANCE * mean
        (rows,) = importance.nonzero()
        return self.x[rows], importance[rows]

    def _of_down(self, expert: int) -> tuple[Array, Array]:
        x, importance = self._of_gate_up(expert)
        return self.activate(x, expert), importance

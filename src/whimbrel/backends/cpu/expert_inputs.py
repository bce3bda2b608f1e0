"""What each expert of a layer gets from a calibration sample."""

from dataclasses import dataclass

import numpy as np

from whimbrel import _native
from whimbrel.backends.cpu.activation import CpuActivation
from whimbrel.ops.activation import RELU2, MlpActivation
from whimbrel.ops.tensor import Array

_GUESTS = 128  # tokens that an expert is given beside its own, of which it may have none
_GUEST_IMPORTANCE = 0.5  # of the mean of a routed token's


@dataclass
class ExpertInputs:
    """The arguments of one call of `experts`. Both methods are `Inputs`."""

    native: _native.Cpu
    x: Array
    gate_up: _native.Matrix
    weights: Array
    ids: Array
    activation: MlpActivation

    def of_gate_up(self, expert: int) -> tuple[Array, Array]:
        squares = np.square(self.weights)
        importance = np.where(self.ids == expert, squares, 0).sum(axis=1)
        mean = squares.sum() / max(squares.size, 1)  # a rank may be sent no rows
        importance[:: max(len(self.x) // _GUESTS, 1)] += _GUEST_IMPORTANCE * mean
        (rows,) = importance.nonzero()
        return self.x[rows], importance[rows]

    def of_down(self, expert: int) -> tuple[Array, Array]:
        (x, importance), first = self.of_gate_up(expert), self.gate_up.expert(expert)
        if self.activation == RELU2:
            hidden = CpuActivation(self.native).relu2(self.native.linear(x, first, 1.0, None))
        else:
            hidden = self.native.gated_linear(x, first, self.activation)
        return hidden, importance

"""Activation functions."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from whimbrel.ops.tensor import Tensor


class Activation(NamedTuple):
    """`g · sigmoid(slope · g + cubic · g³) · (u + shift)`, which covers every gated MLP.

    `g` is the gate, cut to at most `limit`, and `u` is the up projection, cut to `±limit`.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Activation()

GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class ActivationOps(ABC):
    """Activations that are not fused into a GEMM."""

    @abstractmethod
    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """The activation alone, for projections whose formats cannot be packed as one."""

    @abstractmethod
    def gelu(self, x: Tensor) -> Tensor:
        """`x · Φ(x)`, with the normal distribution's exact Φ: `[tokens, width]` → the same."""

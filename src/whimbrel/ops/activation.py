"""Activation functions."""

import math
from abc import ABC, abstractmethod
from typing import Final, Literal, NamedTuple

from whimbrel.ops.tensor import Tensor


class Activation(NamedTuple):
    """The parameters of a gated activation, such as SwiGLU.

    The formula is `g · sigmoid(slope · g + cubic · g³) · (u + shift)`. `g` is the gate, clamped to
    at most `limit`, and `u` is the up projection, clamped to `±limit`.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Activation()

GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))

RELU2: Final = "relu2"
"""The squared ReLU, `max(u, 0)²`, of an MLP that has no gate projection."""

MlpActivation = Activation | Literal["relu2"]


class ActivationOps(ABC):
    """Activations that are not fused into a GEMM."""

    @abstractmethod
    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """Apply a gated activation to two tensors `[tokens, width]`.

        This is for gate and up projections whose formats cannot be packed for `gated_linear`.
        """

    @abstractmethod
    def multiply(self, gate: Tensor, x: Tensor, sigmoid: bool = False) -> Tensor:
        """Compute `gate · x`, or `sigmoid(gate) · x`, from two tensors `[tokens, width]`."""

    @abstractmethod
    def relu2(self, x: Tensor) -> Tensor:
        """Apply the squared ReLU, `max(x, 0)²`, to `[tokens, width]`."""

    @abstractmethod
    def gelu(self, x: Tensor, tanh: bool = False) -> Tensor:
        """Apply the exact GELU, `x · Φ(x)`, or its `tanh` approximation, to `[tokens, width]`."""

    @abstractmethod
    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        """Limit `[tokens, width]` to the range from `low` to `high`."""

"""Activation functions on the C++ kernels."""

from dataclasses import dataclass

from whimbrel import _native
from whimbrel.ops.activation import Activation, ActivationOps
from whimbrel.ops.tensor import Array


@dataclass
class CpuActivation(ActivationOps):
    native: _native.Cpu

    def gate(self, gate: Array, up: Array, activation: Activation) -> Array:
        return self.native.gate(gate, up, activation)

    def multiply(self, gate: Array, x: Array, sigmoid: bool = False) -> Array:
        return self.native.multiply(gate, x, sigmoid)

    def relu2(self, x: Array) -> Array:
        return self.native.relu2(x)

    def gelu(self, x: Array, tanh: bool = False) -> Array:
        return self.native.gelu(x, tanh)

    def clamp(self, x: Array, low: float, high: float) -> Array:
        return self.native.clamp(x, low, high)

"""Activation functions in PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from whimbrel.backends.pytorch.context import TorchOps
from whimbrel.ops.activation import GELU_TANH, SILU, Activation, ActivationOps


class TorchActivation(TorchOps, ActivationOps):
    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        if activation == SILU:
            return silu(gate) * up
        if activation == GELU_TANH:
            return gelu(gate, approximate="tanh") * up
        slope, cubic, limit, shift = activation
        g, u = gate.float().clamp(max=limit), up.float().clamp(-limit, limit)
        return (g * torch.sigmoid(g * (slope + cubic * g * g)) * (u + shift)).to(gate.dtype)

    def gate_halves(self, x: Tensor, activation: Activation) -> Tensor:
        """Apply `gate` to the two halves of the last axis."""
        gate, up = x.chunk(2, dim=-1)
        return self.gate(gate, up, activation)

    def multiply(self, gate: Tensor, x: Tensor, sigmoid: bool = False) -> Tensor:
        return ((gate.float().sigmoid() if sigmoid else gate.float()) * x).to(x.dtype)

    def relu2(self, x: Tensor) -> Tensor:
        return x.float().relu().square().to(x.dtype)

    def gelu(self, x: Tensor, tanh: bool = False) -> Tensor:
        wide = x.float()
        if tanh:
            return gelu(wide, approximate="tanh").to(x.dtype)
        # On an NPU, PyTorch's `gelu` is always the approximation.
        return (wide / 2 * (1 + torch.erf(wide * 0.5**0.5))).to(x.dtype)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)


def apply_soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def masked_softmax(scores: Tensor, visible: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax of the `visible` scores along the last axis, or zeros if none is visible.

    `sinks` broadcasts to `[..., 1]`. A sink takes its share, and is then dropped.
    """
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : visible.shape[-1]].masked_fill(~visible, 0)

"""SwiGLU through `torch_npu`."""

from dataclasses import dataclass

import torch
import torch_npu
from torch import Tensor

from whimbrel.backends.npu.limits import Limit, Limits
from whimbrel.backends.pytorch.activation import TorchActivation
from whimbrel.ops.activation import SILU, Activation


@dataclass
class NpuActivation(TorchActivation):
    limits: Limits

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        if not self._fuses(gate, activation):
            return super().gate(gate, up, activation)
        return self.gate_halves(torch.cat([gate, up], dim=-1), activation)

    def gate_halves(self, x: Tensor, activation: Activation) -> Tensor:
        if not self._fuses(x, activation):
            return super().gate_halves(x, activation)
        gated: Tensor = torch_npu.npu_swiglu(x.contiguous(), dim=-1)
        return gated

    def _fuses(self, x: Tensor, activation: Activation) -> bool:
        return self.limits.allow({Limit.GATE: activation != SILU}) and x.numel() > 0

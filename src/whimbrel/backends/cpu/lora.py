"""Low-rank adapters on the C++ kernels."""

from dataclasses import dataclass

import numpy as np

from whimbrel import _native
from whimbrel.ops.activation import Activation, ActivationOps
from whimbrel.ops.lora import LoraOps, LoraStack
from whimbrel.ops.tensor import FLOAT_TYPES, Array

_ELEMENTS = {dtype: _native.Element[dtype.name] for dtype in FLOAT_TYPES}


@dataclass
class CpuLora(LoraOps):
    native: _native.Cpu
    activation: ActivationOps

    def add(self, x: Array, stack: LoraStack, slots: Array, out: Array, scale: float = 1.0) -> None:
        self.native.add_lora(x, _native_stack(stack), slots, out, scale)

    def add_and_gate(
        self, x: Array, stack: LoraStack, slots: Array, out: Array, activation: Activation
    ) -> Array:
        self.add(x, stack, slots, out)
        inner = stack.widths[0]
        gated: Array = self.activation.gate(out[:, :inner], out[:, inner:], activation)
        return gated

    def add_embedding(
        self, tokens: Array, stack: LoraStack, slots: Array, out: Array, scale: float = 1.0
    ) -> None:
        self.native.add_lora_embedding(tokens, _native_stack(stack), slots, out, scale)


def _native_stack(stack: LoraStack) -> _native.LoraStack:
    down, up = stack.down.view(np.uint8), stack.up.view(np.uint8)
    return _native.LoraStack(down, up, _ELEMENTS[stack.up.dtype], stack.ranks, stack.widths)

"""Low-rank adapters in NumPy."""

from itertools import pairwise

import numpy as np

from whimbrel.backends.reference.activation import ReferenceActivation
from whimbrel.ops.activation import Activation
from whimbrel.ops.lora import NO_ADAPTER, LoraOps, LoraStack
from whimbrel.ops.tensor import Array


class ReferenceLora(LoraOps):
    def add(self, x: Array, stack: LoraStack, slots: Array, out: Array, scale: float = 1.0) -> None:
        for slot in set(slots.tolist()) - {NO_ADAPTER}:
            rows = slots == slot
            for part, (start, end) in enumerate(pairwise(stack.borders)):
                rank = stack.ranks[slot, part]
                inner = scale * (x[rows] @ stack.down[slot, part, :rank].astype(np.float32).T)
                out[rows, start:end] += inner @ stack.up[slot, :rank, start:end].astype(np.float32)

    def add_and_gate(
        self, x: Array, stack: LoraStack, slots: Array, out: Array, activation: Activation
    ) -> Array:
        self.add(x, stack, slots, out)
        gate, up = np.hsplit(out, 2)
        return ReferenceActivation().gate(gate, up, activation)

    def add_embedding(
        self, tokens: Array, stack: LoraStack, slots: Array, out: Array, scale: float = 1.0
    ) -> None:
        for slot in set(slots.tolist()) - {NO_ADAPTER}:
            rows, rank = slots == slot, stack.ranks[slot, 0]
            inner = scale * stack.up[slot, :rank][:, tokens[rows]].astype(np.float32).T
            out[rows] += inner @ stack.down[slot, 0, :rank].astype(np.float32)

"""Low-rank adapters in PyTorch. Every slot runs on every row, so no op waits for the device."""

import torch
from torch import Tensor

from whimbrel.backends.pytorch.activation import TorchActivation
from whimbrel.backends.pytorch.context import TorchOps
from whimbrel.ops.activation import Activation
from whimbrel.ops.lora import LoraOps, LoraStack


class TorchLora(TorchOps, LoraOps):
    def add(
        self, x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, scale: float = 1.0
    ) -> None:
        for slot, (downs, ups) in enumerate(zip(stack.down, stack.up, strict=True)):
            parts = zip(downs, ups.split(stack.widths, 1), out.split(stack.widths, 1), strict=True)
            for rank, (down, up, own) in zip(stack.ranks[slot], parts, strict=True):
                self._expand(scale * (x.float() @ down.float().T), up, rank, slots == slot, own)

    def add_and_gate(
        self, x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, activation: Activation
    ) -> Tensor:
        self.add(x, stack, slots, out)
        gate, up = out.chunk(2, dim=1)
        return TorchActivation(self.context).gate(gate, up, activation)

    def add_embedding(
        self, tokens: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, scale: float = 1.0
    ) -> None:
        for slot, (downs, up) in enumerate(zip(stack.down, stack.up, strict=True)):
            inner = scale * up[:, tokens].float().T
            self._expand(inner, downs[0], stack.ranks[slot, 0], slots == slot, out)

    def _expand(
        self, inner: Tensor, weight: Tensor, rank: Tensor, rows: Tensor, out: Tensor
    ) -> None:
        """Add `inner[:, :rank] · weight[:rank]` to the `rows` of `out` that are true."""
        used = self.arange(len(weight)) < rank
        term = inner.where(used, 0) @ weight.float().where(used[:, None], 0)
        out.copy_(torch.where(rows[:, None], out + term, out))

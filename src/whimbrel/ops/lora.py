"""Low-rank adapters (LoRA), of which each row of a batch may use its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from whimbrel.ops.activation import Activation
from whimbrel.ops.tensor import Tensor

NO_ADAPTER = -1
"""The slot of a row that uses the base model alone."""


@dataclass(frozen=True)
class LoraStack:
    """The adapters of one GEMM, each in a slot. Its outputs are parts, such as q, k and v.

    An adapter adds `x · down[slot, part, :r]ᵀ · up[slot, :r, outputs]` to a part's outputs, where
    `r` is `ranks[slot, part]`. What lies beyond `r` is never read. Floats have the back end's type.
    """

    down: Tensor  # [slots, parts, max rank, columns]: A
    up: Tensor  # [slots, max rank, rows]: B, transposed and scaled
    ranks: Tensor  # [slots, parts], int32; 0 for a part that the adapter leaves alone
    borders: Tensor  # [parts + 1], int32: part p has the outputs from borders[p] to borders[p + 1]
    widths: tuple[int, ...]  # of the parts, for the host


class LoraOps(ABC):
    """Ops that add adapters to what the base model computed.

    `slots` is int32 `[tokens]`, and is written by the host, never by an op. A row with `NO_ADAPTER`
    keeps its bits.
    """

    @abstractmethod
    def add(
        self, x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, scale: float = 1.0
    ) -> None:
        """Add `scale` times the adapters' outputs for `x` `[tokens, columns]` to `[tokens, rows]`.

        `out` has the type of activations, or is float32.
        """

    @abstractmethod
    def add_and_gate(
        self, x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, activation: Activation
    ) -> Tensor:
        """`add` to a gate and an up part, and activate: → `[tokens, rows / 2]`. `out` is spent."""

    @abstractmethod
    def add_embedding(
        self, tokens: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, scale: float = 1.0
    ) -> None:
        """Add `scale · up[slot, :r, token] · down[slot, 0, :r]` to `out` `[tokens, columns]`."""

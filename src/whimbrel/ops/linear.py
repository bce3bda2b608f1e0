"""GEMMs and embeddings, and the packing of their weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import Activation
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Packed, Weight


class LinearOps(ABC):
    """Ops on weights, in the layout that their own `pack` and `pack_stack` give them."""

    @abstractmethod
    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Packed:
        """Join weights of one `kind` along their rows, in the device's layout.

        `gated` takes exactly `(gate, up)`, for `gated_linear`. `quantization` converts `Dense`
        parts and leaves others as they are.
        """

    @abstractmethod
    def pack_stack(
        self,
        count: int,
        matrices: Iterable[Sequence[Weight]],
        *,
        quantization: Quantization | None = None,
    ) -> Packed:
        """Pack `count` matrices of one shape and `kind` for `grouped_linear`, one at a time."""

    @abstractmethod
    def embed(self, tokens: Tensor, table: Packed, scale: float = 1.0) -> Tensor:
        """Look up ids `[tokens]` in `table`, and multiply by `scale`: `[tokens, hidden]`."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        """Compute `x · Wᵀ + bias`: `[tokens, columns]` → `[tokens, rows]`."""

    @abstractmethod
    def gated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Tensor:
        """Project to gate and up, and activate: `[tokens, columns]` → `[tokens, rows / 2]`."""

    @abstractmethod
    def logits(
        self, x: Tensor, weight: Packed, scale: float = 1.0, soft_cap: float | None = None
    ) -> Tensor:
        """Compute `linear` in float32, then scale and soft-cap it. For LM heads and routers."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, weight: Packed) -> Tensor:
        """Multiply each group by its own matrix of a stack.

        `[tokens, groups, columns]` → `[tokens, groups, rows]`
        """

"""Products with weights, and the packing of those weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import Activation
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Packed, Weight


class LinearOps(ABC):
    """Ops on weights in a layout of their own, which `pack` and `pack_stack` make."""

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
        """`[tokens]` → `[tokens, hidden]`: rows of `table`, times `scale`."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        """`[tokens, columns]` → `[tokens, rows]`."""

    @abstractmethod
    def gated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Tensor:
        """`[tokens, columns]` → `[tokens, rows / 2]`: the activation of `gate(x)` and `up(x)`."""

    @abstractmethod
    def logits(
        self, x: Tensor, weight: Packed, scale: float = 1.0, soft_cap: float | None = None
    ) -> Tensor:
        """As `linear`, times `scale`, then capped, and always in float32. For heads and routers."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, weight: Packed) -> Tensor:
        """`[tokens, groups, columns]` → `[tokens, groups, rows]`, by a stack of matrices."""

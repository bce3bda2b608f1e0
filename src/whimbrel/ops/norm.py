"""RMSNorm and LayerNorm."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from whimbrel.ops.tensor import Tensor


@dataclass(frozen=True)
class Norm:
    """The parameters of an RMSNorm or a LayerNorm.

    It computes `x / √(mean(x²) + eps) · weight + bias` over the last axis, in float32.
    """

    weight: Tensor  # float32 [width]; or [groups, width / groups], to norm each group on its own
    eps: float
    centered: bool = False  # whether the mean is subtracted first, as in LayerNorm
    bias: Tensor | None = None  # like `weight`


class NormOps(ABC):
    """Ops that normalise each token."""

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalise each row of `[tokens, hidden]`."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        """Add `scale · x` to `residual` in place, and return the norm of the sum."""

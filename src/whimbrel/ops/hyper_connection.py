"""DeepSeek-V4's hyper-connections, which keep several residual streams for each token."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from whimbrel.ops.tensor import Tensor


@dataclass(frozen=True)
class Mixing:
    """A hyper-connection over n streams: n logits read them, and n + n² more may write."""

    scales: Tensor  # float32, one for each logit
    bias: Tensor
    norm_eps: float
    eps: float
    iterations: int  # of Sinkhorn's normalisation


class HyperConnectionOps(ABC):
    """Ops that read and write residual streams `[tokens, n, hidden]`."""

    @abstractmethod
    def spread_streams(self, x: Tensor, count: int) -> Tensor:
        """`[tokens, hidden]` → `[tokens, count, hidden]`, all the same."""

    @abstractmethod
    def read_streams(
        self, streams: Tensor, logits: Tensor, mixing: Mixing
    ) -> tuple[Tensor, Tensor]:
        """A weighted sum of `[tokens, n, hidden]`, and the float32 routes for `write_streams`.

        `logits` come from the streams as they are; the op divides them by their root mean square.
        """

    @abstractmethod
    def write_streams(self, x: Tensor, streams: Tensor, routes: Tensor) -> Tensor:
        """New streams: `out[j] = routes[j] · x + Σ routes[n + i · n + j] · streams[i]`."""

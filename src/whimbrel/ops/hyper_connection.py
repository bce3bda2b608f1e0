"""DeepSeek-V4's hyper-connections, which keep several residual streams for each token."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from whimbrel.ops.tensor import Tensor


@dataclass(frozen=True)
class Mixing:
    """The parameters of a hyper-connection over n residual streams.

    The first n logits weight the streams that are read. If it also writes, n + n² more follow.
    """

    scales: Tensor  # float32, one for each logit
    bias: Tensor
    norm_eps: float
    eps: float
    iterations: int  # of Sinkhorn's normalisation


class HyperConnectionOps(ABC):
    """Ops that read and write residual streams `[tokens, n, hidden]`."""

    @abstractmethod
    def spread_streams(self, x: Tensor, count: int) -> Tensor:
        """Copy `[tokens, hidden]` into each of `count` streams: `[tokens, count, hidden]`."""

    @abstractmethod
    def read_streams(
        self, streams: Tensor, logits: Tensor, mixing: Mixing
    ) -> tuple[Tensor, Tensor]:
        """Mix streams `[tokens, n, hidden]` into one input `[tokens, hidden]`.

        Also returns the float32 `routes` for `write_streams`. `logits` are computed from the
        streams without a norm, and the op divides them by the root mean square of the streams.
        """

    @abstractmethod
    def write_streams(self, x: Tensor, streams: Tensor, routes: Tensor) -> Tensor:
        """Mix a branch's output `x` and the old streams into new streams.

        `out[j] = routes[j] · x + Σ routes[n + i · n + j] · streams[i]`
        """

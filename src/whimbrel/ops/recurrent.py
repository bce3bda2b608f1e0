"""The ops of recurrent layers: a short convolution, Gated DeltaNet and Mamba-2."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor

L2_EPS = 1e-6
"""What the delta rule adds to the squared length of a query or a key before it normalises it."""


@dataclass(frozen=True)
class Convolution:
    """A causal depthwise convolution: `y[t] = bias + Σ weight[j] · x[t − taps + 1 + j]`."""

    weight: Tensor  # float32 [taps, channels]; the last tap is the newest
    bias: Tensor | None = None  # float32 [channels]
    silu: bool = False  # whether SiLU follows


@dataclass(frozen=True)
class Decay:
    """How a head's state fades: by `exp(−rate · Δ)`, where `Δ = clamp(softplus(dt + bias))`."""

    rate: Tensor  # float32 [heads]: exp(A_log)
    bias: Tensor  # float32 [heads]
    limits: tuple[float, float] = (0.0, math.inf)  # of Δ

    def __post_init__(self) -> None:
        if self.limits[1] > 1e38:  # some configs write infinity as 1e308, which float32 cannot hold
            object.__setattr__(self, "limits", (self.limits[0], math.inf))


class RecurrentOps(ABC):
    """Ops that carry a state from each of a request's tokens to the next.

    `state` is a float32 cache `[pages, 1, size]` of the kind "state", in an order that is the back
    end's own, and `batch` is that group's. A request starts from zero if it has no cached tokens,
    and otherwise from its page, which it leaves as its last token makes it. All of a request's
    rows form one chain, so `batch.masks` must be `None`.

    `keep`, int32 `[requests]`, is for speculation, where no request has over 32 rows. Every row
    still has its output, but the page takes in only a request's first `keep` rows. So zeros verify
    draft tokens, and a second call with the accepted lengths commits them.

    Heads of `q` and `k` are shared: value head `h` uses key head `h // (heads / key_heads)`.
    """

    @abstractmethod
    def causal_conv(
        self, x: Tensor, conv: Convolution, state: Tensor, batch: Batch, keep: Tensor | None = None
    ) -> Tensor:
        """`[tokens, channels]` → the same. The state is the last `taps − 1` rows of `x`."""

    @abstractmethod
    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        state: Tensor,
        batch: Batch,
        keep: Tensor | None = None,
    ) -> Tensor:
        """Gated DeltaNet: `v` `[tokens, heads, value_dim]` → the same.

        `q` and `k` are `[tokens, key_heads, key_dim]`, and the op normalises them to the lengths
        `key_dim^−½` and 1. `dt` and `beta` are `[tokens, heads]`. A head's state `S` is
        `[value_dim, key_dim]`. It fades, then gains `sigmoid(beta) · (v − S·k) · kᵀ`, and the
        output is `S·q`.
        """

    @abstractmethod
    def selective_scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        skip: Tensor,
        decay: Decay,
        state: Tensor,
        batch: Batch,
        keep: Tensor | None = None,
    ) -> Tensor:
        """Mamba-2, whose C, B and x are `q`, `k` and `v`, shaped as for `gated_delta_rule`.

        Nothing is normalised. The state fades, then gains `Δ · v · kᵀ`, and the output is
        `S·q + skip · v`. `skip` is float32 `[heads]`: Mamba's D.
        """

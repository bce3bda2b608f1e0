"""Multi-head attention over a paged KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from whimbrel.core.cache import CacheSpec
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor

MASK_BITS = 31
"""The width of a tree mask, in bits: see `Batch.masks`."""


@dataclass(frozen=True)
class Rotary:
    """RoPE over pairs `(i, i + width / 2)`, after optional plain RMS norms of each head.

    `width` is that of `cos_sin`. A head's values from there on are not rotated.
    """

    cos_sin: Tensor | None  # float32 [positions, width]: cosines, then sines; None for no RoPE
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    query_scales: Tensor | None = None  # float32 [positions]: a factor for each query


class CacheScales(NamedTuple):
    """The divisors of keys and values in an FP8 KV cache. The quotients saturate at ±448."""

    key: float = 1.0
    value: float = 1.0


UNSCALED = CacheScales()


@dataclass(frozen=True)
class Variant:
    """How a layer's attention differs from full, causal attention.

    Below, a query is at position p and a key at j. Pages that lie wholly before a query's window or
    chunk may have been freed.
    """

    causal: bool = True  # if not, every query sees all of its request's keys, which may be none
    window: int | None = None  # p − window < j; and if not causal, j < p + window
    chunk: int | None = None  # j // chunk == p // chunk
    soft_cap: float | None = None  # a scaled score s becomes cap · tanh(s / cap)
    sinks: Tensor | None = None  # float32 [heads]: one more score for each head, with no value
    scales: CacheScales = UNSCALED


PLAIN = Variant()


class AttentionOps(ABC):
    """Ops on a KV cache, in the layout that their own `allocate_cache` gives it."""

    @abstractmethod
    def allocate_cache(self, spec: CacheSpec, pages: int) -> Tensor:
        """Allocate one layer's KV cache. A slot that was never written may hold NaN."""

    @abstractmethod
    def rope_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotary: Rotary,
        cache: Tensor,
        batch: Batch,
        scales: CacheScales = UNSCALED,
    ) -> Tensor:
        """Rotate `q` and `k`, write `k` and `v` to their slots, and return the rotated `q`.

        `q` is `[tokens, heads, head_dim]`, and may be overwritten; `k` and `v` are
        `[tokens, kv_heads, head_dim]`.
        """

    @abstractmethod
    def attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Tensor:
        """Attend from queries `[tokens, heads, head_dim]` to the cache, and return that shape."""

    def encoder_attention(
        self,
        qkv: Sequence[Tensor],
        rotary: Rotary,
        cache: Tensor,
        batch: Batch,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        """Rotate, and attend both ways, in requests whose tokens are all in this batch.

        `qkv` are as for `rope_store`. The cache is only scratch, which a back end may do without.
        """
        q, k, v = qkv
        q = self.rope_store(q, k, v, rotary, cache, batch)
        return self.attention(q, cache, batch, scale, Variant(causal=False, window=window))

"""Attention over a paged KV cache on the C++ kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

from whimbrel import _native
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.attention import PLAIN, UNSCALED, AttentionOps, CacheScales, Rotary, Variant
from whimbrel.ops.batch import Batch
from whimbrel.ops.host import allocate_rows
from whimbrel.ops.tensor import Array


@dataclass
class CpuAttention(AttentionOps):
    native: _native.Cpu

    def allocate_cache(self, spec: CacheSpec, pages: int) -> _native.Cache | Array:
        if len(spec.entry_shape) == 1:
            return allocate_rows(spec, pages, _native.PAGE_SIZE)
        _, kv_heads, head_dim = spec.entry_shape
        return _native.Cache(pages, kv_heads, head_dim, _native.Element[spec.dtype])

    def rope_store(
        self,
        q: Array,
        k: Array,
        v: Array,
        rotary: Rotary,
        cache: _native.Cache,
        batch: Batch,
        scales: CacheScales = UNSCALED,
    ) -> Array:
        self.native.rope_store(q, k, v, rotary, cache, batch, scales)
        return q

    def attention(
        self, q: Array, cache: _native.Cache, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Array:
        return self.native.attention(q, cache, batch, scale, variant)

    def encoder_attention(
        self,
        qkv: Sequence[Array],
        rotary: Rotary,
        cache: _native.Cache,
        batch: Batch,
        scale: float,
        window: int | None = None,
    ) -> Array:
        q, k, v = qkv
        return self.native.encoder_attention(q, k, v, rotary, cache, batch, scale, window or 0)

"""Attention over a paged KV cache in NumPy."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from whimbrel.backends.reference.activation import apply_soft_cap, softmax
from whimbrel.backends.reference.norm import ReferenceNorm
from whimbrel.backends.reference.rounding import to_float8
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.attention import (
    MASK_BITS,
    PLAIN,
    UNSCALED,
    AttentionOps,
    CacheScales,
    Rotary,
    Variant,
)
from whimbrel.ops.batch import Batch
from whimbrel.ops.host import allocate_rows
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import FLOAT8, Array


@dataclass
class ReferenceAttention(AttentionOps):
    page_size: int

    def allocate_cache(self, spec: CacheSpec, pages: int) -> Array:
        if len(spec.entry_shape) == 1:
            return allocate_rows(spec, pages, self.page_size)
        return np.zeros((pages * self.page_size, *spec.entry_shape), spec.dtype)

    def rope_store(
        self,
        q: Array,
        k: Array,
        v: Array,
        rotary: Rotary,
        cache: Array,
        batch: Batch,
        scales: CacheScales = UNSCALED,
    ) -> Array:
        def rotate(x: Array, norm: Norm | None) -> Array:
            x = ReferenceNorm().rms_norm(x, norm) if norm else x
            if rotary.cos_sin is None:
                return x
            cos, sin = np.split(rotary.cos_sin[batch.positions][:, None], 2, axis=-1)
            a, b, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
            return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

        q, k = rotate(q, rotary.query_norm), rotate(k, rotary.key_norm)
        entries = np.stack([k * (1 / scales.key), v * (1 / scales.value)], axis=1)
        cache[batch.slots] = to_float8(entries) if cache.dtype == FLOAT8 else entries
        if rotary.query_scales is not None:
            q = q * rotary.query_scales[batch.positions, None, None]
        return q

    def attention(
        self, q: Array, cache: Array, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Array:
        out = np.zeros(q.shape, np.float32)
        sinks = -np.inf if variant.sinks is None else variant.sinks[:, None, None]
        for rows, slots in _requests(batch, self.page_size):
            visible = _visibility(batch, rows, len(slots), variant)
            seen = visible.any(axis=0)  # the others may hold anything
            entries = cache[slots[seen]].astype(np.float32).transpose(1, 2, 0, 3)
            k, v = np.repeat(entries, q.shape[1] // cache.shape[2], axis=1)  # [heads, keys, dim]
            queries = q[rows].transpose(1, 0, 2)
            scores = queries @ k.transpose(0, 2, 1) * (scale * variant.scales.key)
            scores = np.where(visible[:, seen], apply_soft_cap(scores, variant.soft_cap), -np.inf)
            out[rows] = (softmax(scores, sinks) @ v).transpose(1, 0, 2)
        return out * np.float32(variant.scales.value)


def _requests(batch: Batch, page_size: int) -> Iterator[tuple[slice, Array]]:
    """Yield each request's rows of the batch, and the cache slots of its keys."""
    for request, length in enumerate(batch.key_lengths):
        page, row = np.divmod(np.arange(length), page_size)
        slots = batch.pages[batch.page_starts[request] + page] * page_size + row
        yield slice(*batch.query_starts[request : request + 2]), slots


def _ancestry(batch: Batch, rows: slice, keys: int) -> Array:
    """Which keys lie on each query's branch, its own included: bool `[queries, keys]`."""
    back = np.arange(keys - (rows.stop - rows.start), keys)[:, None] - np.arange(keys)
    path: Array = back >= 0
    if batch.masks is not None:
        hidden = batch.masks[rows, None] >> np.clip(back - 1, 0, MASK_BITS) & 1
        path &= (back == 0) | (hidden == 0)
    return path


def _visibility(batch: Batch, rows: slice, keys: int, variant: Variant) -> Array:
    """Which keys each query of one request attends to: bool `[queries, keys]`."""
    if not variant.causal:
        back = np.arange(keys - (rows.stop - rows.start), keys)[:, None] - np.arange(keys)
        near: Array = np.abs(back) < (variant.window or np.inf)
        return near
    visible = _ancestry(batch, rows, keys)
    if variant.window or variant.chunk:
        j = visible.cumsum(axis=1) - 1
        p = j[:, -1:]
        if variant.window:
            visible &= j > p - variant.window
        if variant.chunk:
            visible &= j // variant.chunk == p // variant.chunk
    return visible

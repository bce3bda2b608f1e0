"""Attention over a paged KV cache in PyTorch."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from whimbrel.backends.pytorch.activation import apply_soft_cap, masked_softmax
from whimbrel.backends.pytorch.arrays import torch_type
from whimbrel.backends.pytorch.context import TorchOps, pieces
from whimbrel.backends.pytorch.encodings import from_fp8, to_fp8
from whimbrel.backends.pytorch.norm import normalize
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
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import FLOAT8


class _Tile(NamedTuple):
    """Queries that attend together: some requests with equal counts, or part of one request."""

    requests: slice
    rows: slice  # their queries in this tile
    back: int  # how far before the end of its request's keys the first of those lies
    keys: int  # no request has more


class TorchAttention(TorchOps, AttentionOps):
    def allocate_cache(self, spec: CacheSpec, pages: int) -> Tensor:
        """Allocate `[pages, 2, kv_heads, page_size, head_dim]`, with FP8 as bytes, as CUDA does."""
        *heads, width = spec.entry_shape
        shape = pages, *heads, spec.page_entries(self.context.page_size), width
        dtype = torch.uint8 if np.dtype(spec.dtype) == FLOAT8 else torch_type(spec.dtype)
        return torch.empty(shape, dtype=dtype, device=self.context.device)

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
        def rotate(x: Tensor, norm: Norm | None) -> Tensor:
            x = normalize(x, norm) if norm else x.float()
            if rotary.cos_sin is None:
                return x
            cos, sin = rotary.cos_sin[batch.positions][:, None].chunk(2, dim=-1)
            a, b, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

        queries, keys = rotate(q, rotary.query_norm), rotate(k, rotary.key_norm)
        entries = torch.stack([keys * (1 / scales.key), v.float() * (1 / scales.value)], dim=1)
        stored = to_fp8(entries) if cache.dtype == torch.uint8 else entries.to(cache.dtype)
        page_size = self.context.page_size
        cache[batch.slots // page_size, :, :, batch.slots % page_size] = stored
        if rotary.query_scales is not None:
            queries = queries * rotary.query_scales[batch.positions][:, None, None]
        return queries.to(q.dtype)

    def attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Tensor:
        out = q.new_empty(q.shape)

        def work(q: Tensor, out: Tensor) -> None:
            entry = 2 * cache.shape[2] * cache.shape[4]
            for tile in _tiles(batch, q.shape[1], entry):
                out[tile.rows] = self._attend(q[tile.rows], cache, batch, tile, scale, variant)

        self.context.host_callback(work, q, out)
        return out

    def _attend(
        self, q: Tensor, cache: Tensor, batch: Batch, tile: _Tile, scale: float, variant: Variant
    ) -> Tensor:
        """Attend from the queries of one tile, and return float32 `[tokens, heads, head_dim]`."""
        visible = self._visibility(batch, tile, variant)
        seen = visible.any(dim=1)  # other keys may hold NaN, or have no page
        keys, page_size = self.arange(tile.keys), self.context.page_size
        listed = batch.page_starts[tile.requests, None] + keys // page_size
        entries = cache[batch.pages[listed * seen] * seen, :, :, keys % page_size]
        entries = from_fp8(entries) if cache.dtype == torch.uint8 else entries.float()
        k, v = entries.masked_fill(~seen[..., None, None, None], 0).unbind(2)

        # r: request, q: query, k: key, h: KV head, g: query head of that KV head, d: dimension.
        kv_heads = cache.shape[2]
        grouped = q.float().unflatten(0, visible.shape[:2]).unflatten(2, (kv_heads, -1))
        scores = torch.einsum("rqhgd,rkhd->rhgqk", grouped, k) * (scale * variant.scales.key)
        scores = apply_soft_cap(scores, variant.soft_cap)
        sinks = None if variant.sinks is None else variant.sinks.view(kv_heads, -1, 1, 1)
        weights = masked_softmax(scores, visible[:, None, None], sinks)
        mixed = torch.einsum("rhgqk,rkhd->rqhgd", weights, v)
        return mixed.reshape(q.shape) * variant.scales.value

    def _visibility(self, batch: Batch, tile: _Tile, variant: Variant) -> Tensor:
        """Which keys each query sees: bool `[requests, queries, keys]`."""
        lengths, keys = batch.key_lengths[tile.requests, None, None], self.arange(tile.keys)
        queries = (tile.rows.stop - tile.rows.start) // len(lengths)
        back = lengths - tile.back + self.arange(queries)[:, None] - keys
        if not variant.causal:
            within: Tensor = (keys < lengths).expand(-1, queries, -1)
            return within & (back.abs() < variant.window) if variant.window else within
        visible: Tensor = back >= 0
        if batch.masks is not None:
            masks = batch.masks[tile.rows].view(-1, queries, 1)
            hidden = masks >> (back - 1).clamp(0, MASK_BITS) & 1
            visible &= (back == 0) | (hidden == 0)
        if variant.window or variant.chunk:
            position = visible.cumsum(dim=2) - 1  # along the query's own branch
            own = position[..., -1:]
            if variant.window:
                visible &= position > own - variant.window
            if variant.chunk:
                visible &= position // variant.chunk == own // variant.chunk
        return visible


def _tiles(batch: Batch, heads: int, entry: int) -> Iterator[_Tile]:
    """Cut a batch into tiles of bounded size. `entry` is the elements that one token caches."""
    starts, lengths = batch.query_starts.tolist(), batch.key_lengths.tolist()
    counts = [end - start for start, end in pairwise(starts)]
    for count, equals in groupby(range(len(counts)), counts.__getitem__):
        run = list(equals)
        longest = max(lengths[request] for request in run)
        for piece in pieces(len(run), longest * max(count * heads, entry)):
            first, last = run[piece.start], run[piece.stop - 1]
            requests = slice(first, last + 1)
            # These are all of the queries, unless a request is too large to share a tile.
            for queries in pieces(count, longest * heads):
                rows = slice(starts[first] + queries.start, starts[last] + queries.stop)
                yield _Tile(requests, rows, count - queries.start, max(lengths[requests]))

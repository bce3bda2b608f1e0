"""Attention over a paged KV cache in PyTorch."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from whimbrel.backends.pytorch.activation import apply_soft_cap, masked_softmax
from whimbrel.backends.pytorch.arrays import torch_type
from whimbrel.backends.pytorch.context import TorchOps, pieces
from whimbrel.backends.pytorch.encodings import from_fp8, to_fp8
from whimbrel.backends.pytorch.key_ranges import bit_of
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

# Not cuDNN's, which is compiled anew for each length.
_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tile(NamedTuple):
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
        if not len(q):
            return q
        queries = self._normalize(q, rotary.query_norm)
        keys = self._normalize(k, rotary.key_norm)
        if (table := rotary.cos_sin) is not None:
            both = torch.cat([queries, keys], dim=1)
            rotated = self._rotate(both[..., : table.shape[1]], table, batch)
            if table.shape[1] < both.shape[2]:
                rotated = torch.cat([rotated, both[..., table.shape[1] :].to(rotated.dtype)], dim=2)
            is_fp8 = cache.dtype == torch.uint8
            rotated = rotated if is_fp8 else rotated.to(q.dtype)
            queries, keys = rotated.split([q.shape[1], k.shape[1]], dim=1)
        if scales != UNSCALED:
            keys, v = keys.float() * (1 / scales.key), v.float() * (1 / scales.value)
        entries = torch.stack([keys, v.to(keys.dtype)], dim=1)

        def rows() -> Tensor:
            pages, places = batch.slots // cache.shape[3], batch.slots % cache.shape[3]
            heads = self.arange(2 * cache.shape[2])
            return _first_rows(cache, pages, places)[:, None] + heads * cache.shape[3]

        stored = to_fp8(entries) if cache.dtype == torch.uint8 else entries.to(cache.dtype)
        cache.flatten(0, 3)[self.once(batch, ("stored", k.shape[1]), rows)] = stored.flatten(1, 2)
        if rotary.query_scales is not None:
            queries = queries * rotary.query_scales[batch.positions][:, None, None]
        return queries.to(q.dtype)

    def _normalize(self, x: Tensor, norm: Norm | None) -> Tensor:
        return normalize(x, norm) if norm else x

    def _rotate(self, x: Tensor, table: Tensor, batch: Batch) -> Tensor:
        """Rotate all of `[tokens, heads, width]`. The result may be float32."""

        def factors() -> tuple[Tensor, Tensor]:
            cos, sin = table[batch.positions][:, None].chunk(2, dim=2)
            return torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)

        cos, sin = self.once(batch, ("angles", table), factors)
        x = x.float()
        return torch.addcmul(x * cos, x.roll(x.shape[2] // 2, dims=2), sin)

    def attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Tensor:
        steps, requests = self.context.steps, len(batch.key_lengths)
        decodes = batch.decodes if steps and batch.masks is None else 0
        if decodes and decodes == requests:
            return self._decode(q, cache, batch, scale, variant)
        out = q.new_empty(q.shape)
        if decodes:
            out[:decodes] = self._decode(q[:decodes], cache, batch, scale, variant)
        # With as many queries in each request, a bound on the keys is all that the host needs.
        is_even = len(q) == requests * batch.max_queries
        longest = steps.most_keys(batch) if steps and is_even else None

        def work(q: Tensor, out: Tensor) -> None:
            if longest is None:
                starts, lengths = self.host_sizes(batch)
            else:
                starts = [r * batch.max_queries for r in range(requests + 1)]
                lengths = [longest] * requests
            entry = 2 * cache.shape[2] * cache.shape[4]
            for tile in _tiles(starts, lengths, decodes, q.shape[1], entry):
                out[tile.rows] = self._attend(q[tile.rows], cache, batch, tile, scale, variant)

        self.call(work, q, out, waits=longest is None)
        return out

    def host_sizes(self, batch: Batch) -> tuple[list[int], list[int]]:
        """Read `query_starts` and `key_lengths`. Only the first layer waits for the device."""

        def read() -> tuple[list[int], list[int]]:
            both = torch.cat([batch.query_starts, batch.key_lengths]).tolist()
            return both[: len(batch.query_starts)], both[len(batch.query_starts) :]

        steps = self.context.steps
        is_replayed = steps and steps.graphs and not batch.spans  # and then its callbacks repeat
        return read() if is_replayed else self.once(batch, "sizes", read)

    def _decode(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, variant: Variant
    ) -> Tensor:
        """Attend from the leading requests, which have one query each, to a copy of their keys."""
        assert self.context.steps
        kv_heads, width = cache.shape[2], cache.shape[4]
        count = self.context.steps.most_keys(batch)
        count = max(min(count, variant.window or count, variant.chunk or count), 1)
        key = "decode", kv_heads, count, variant.window, variant.chunk, variant.causal, q.dtype
        rows, bias = self.once(
            batch, key, lambda: self._last_keys(cache, batch, count, variant, q.dtype)
        )
        # The query heads of a KV head are the rows of its product.
        grouped, flat, outputs = q.unflatten(1, (kv_heads, -1)), cache.flatten(0, 3), []
        for part in pieces(len(q), 6 * kv_heads * count * width):  # with room for the indices
            entries = self._take_rows(flat, rows[part])
            entries = from_fp8(entries) if cache.dtype == torch.uint8 else entries
            k, v = entries.to(q.dtype).unbind(1)
            outputs.append(_mix(grouped[part], k, v, bias[part], scale, variant))
        out = (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).reshape(q.shape)
        if not variant.causal:  # a request may then have no keys
            out = out.masked_fill(batch.key_lengths[: len(q), None, None] == 0, 0)
        return out.contiguous()

    def _take_rows(self, flat: Tensor, rows: Tensor) -> Tensor:
        """`flat[rows]`, in the way that is fastest on its device."""
        if flat.is_cuda and flat[0].nbytes % 8 == 0:  # one index would give a row a whole block
            words = flat.view(torch.int64)
            return words[rows[..., None], self.arange(words.shape[1])].view(flat.dtype)
        if flat.dtype == torch.uint8:  # which `index_select` does not take on an NPU
            return flat[rows]
        return flat.index_select(0, rows.flatten()).view(*rows.shape, -1)

    def _last_keys(
        self, cache: Tensor, batch: Batch, count: int, variant: Variant, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Find the last `count` keys of each decode.

        Returns their rows in the flat cache `[decodes, 2, kv_heads, count]`, and a bias
        `[decodes, 1, 1, count]` of −∞ for those that are not seen.
        """
        last = batch.key_lengths[: batch.decodes, None] - 1
        back, size = self.arange(count), cache.shape[3]
        hidden = back > (last % variant.chunk if variant.chunk and variant.causal else last)
        # Those read the last key instead, since theirs may hold NaN, or have no page.
        keys = (last - back.masked_fill(hidden, 0)).clamp(min=0)
        pages = batch.pages[batch.page_starts[: batch.decodes, None] + keys // size]
        first = _first_rows(cache, pages * (last >= 0), keys % size)
        heads = self.arange(2 * cache.shape[2]).view(2, -1, 1)
        bias = hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill(hidden, -torch.inf)
        return first[:, None, None] + heads * size, bias[:, None, None]

    def _attend(
        self, q: Tensor, cache: Tensor, batch: Batch, tile: Tile, scale: float, variant: Variant
    ) -> Tensor:
        """Attend from the queries of one tile, and return float32 `[tokens, heads, head_dim]`."""
        keys, page_size = self.arange(tile.keys), self.context.page_size
        visible = self.visibility(batch, tile, variant, keys)
        seen = visible.any(dim=1)  # other keys may hold NaN, or have no page
        listed = batch.page_starts[tile.requests, None] + keys // page_size
        first = _first_rows(cache, batch.pages[listed * seen] * seen, keys % page_size)
        heads = self.arange(2 * cache.shape[2]).view(2, -1)
        entries = cache.flatten(0, 3)[first[..., None, None] + heads * page_size]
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

    def visibility(self, batch: Batch, tile: Tile, variant: Variant, keys: Tensor) -> Tensor:
        """Which keys each query sees: bool `[requests, queries, keys]`.

        `keys` are consecutive, `[keys]` or `[requests, 1, keys]`.
        """
        lengths = batch.key_lengths[tile.requests, None, None]
        queries = (tile.rows.stop - tile.rows.start) // len(lengths)
        back = lengths - tile.back + self.arange(queries)[:, None] - keys
        if not variant.causal:
            within: Tensor = (keys < lengths).expand(-1, queries, -1)
            return within & (back.abs() < variant.window) if variant.window else within
        visible: Tensor = back >= 0
        if batch.masks is not None:
            masks = batch.masks[tile.rows].view(-1, queries, 1)
            hidden = bit_of(masks, (back - 1).clamp(0, MASK_BITS))
            visible &= (back == 0) | (hidden == 0)
        if variant.window or variant.chunk:
            position = (
                keys[..., :1] + visible.int().cumsum(dim=2) - 1
            )  # along the query's own branch
            own = position[..., -1:]
            if variant.window:
                visible &= position > own - variant.window
            if variant.chunk:
                visible &= position // variant.chunk == own // variant.chunk
        return visible


def _first_rows(cache: Tensor, pages: Tensor, places: Tensor) -> Tensor:
    """Where tokens have the key of their first head, in the cache as `[rows, head_dim]`."""
    return pages.long() * cache.shape[1:4].numel() + places


def _mix(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, variant: Variant) -> Tensor:
    """Attend from `[requests, kv_heads, rows, head_dim]` to keys and values of that form."""
    scale *= variant.scales.key
    if variant.soft_cap or variant.sinks is not None:
        scores = apply_soft_cap(q.float() @ k.float().mT * scale, variant.soft_cap)
        sinks = None if variant.sinks is None else variant.sinks.view(q.shape[1], -1, 1)
        mixed = masked_softmax(scores, bias == 0, sinks) @ v.float()
    else:
        with sdpa_kernel(_KERNELS) if q.is_cuda else nullcontext():
            mixed = scaled_dot_product_attention(q, k, v, bias, scale=scale)
    return (mixed if variant.scales.value == 1 else mixed * variant.scales.value).to(q.dtype)


def _tiles(
    starts: list[int], lengths: list[int], skipped: int, heads: int, entry: int
) -> Iterator[Tile]:
    """Cut all but the first `skipped` requests into tiles of bounded size.

    `entry` is the elements that one token caches.
    """
    counts = [end - start for start, end in pairwise(starts)]
    for count, equals in groupby(range(skipped, len(counts)), counts.__getitem__):
        run = list(equals)
        longest = max(lengths[request] for request in run)
        for piece in pieces(len(run), longest * max(count * heads, entry)):
            first, last = run[piece.start], run[piece.stop - 1]
            requests = slice(first, last + 1)
            # These are all of the queries, unless a request is too large to share a tile.
            for queries in pieces(count, longest * heads):
                rows = slice(starts[first] + queries.start, starts[last] + queries.stop)
                yield Tile(requests, rows, count - queries.start, max(lengths[requests]))

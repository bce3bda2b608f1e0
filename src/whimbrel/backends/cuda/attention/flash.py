"""Attention through FlashInfer's paged prefill wrapper.

That wrapper serves decodes too: FlashInfer's own tensor-core decode launches the same kernel.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from whimbrel.backends.cuda.dispatch import FEW_QUERIES
from whimbrel.backends.cuda.flash_layout import Layout, as_int32, offsets
from whimbrel.backends.cuda.flash_planner import WORKSPACE, Kind, Planner, Shape, aligned, refuse
from whimbrel.backends.cuda.gpu import Gpu, blocks
from whimbrel.ops.attention import Variant
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Array

_HEAD_DIMS = 64, 128, 256
_SCHEDULE = 2**17  # bytes for a plan of a fixed shape, in place of the 8 MiB that a wrapper takes
_TILE = 128  # the most queries of one head or group that a block takes


def attention(
    planner: Planner, q: Tensor, cache: Tensor, batch: Batch, scale: float, variant: Variant
) -> Tensor:
    """Implement `AttentionOps.attention`."""
    _, _, kv_heads, page, dim = cache.shape
    refuse(
        {
            f"heads of size {dim}": dim not in _HEAD_DIMS,
            "chunked attention": variant.chunk is not None,
            "two-sided windows": variant.window is not None and not variant.causal,
        }
    )
    q, out = aligned(q), planner.gpu.empty(*q.shape, dtype=q.dtype)
    is_fp8, sinks = cache.dtype == torch.uint8, variant.sinks
    entries = cache.view(torch.float8_e4m3fn) if is_fp8 else cache
    scales = {"k_scale": float(variant.scales.key), "v_scale": float(variant.scales.value)}

    def run(wrapper: Any, q: Tensor, out: Tensor) -> None:
        result = wrapper.run(q, entries, out=out, return_lse=sinks is not None, **scales)
        if sinks is not None:  # these kernels ignore their argument `sinks`
            out *= (result[1] * math.log(2) - sinks).sigmoid_()[..., None]

    sizes = q.shape[1], kv_heads, dim, page
    rules = float(scale), variant.window, variant.soft_cap or None
    decode = prompt = _Paged(*sizes, q.dtype, entries.dtype, *rules, "none", "fa2", planner.gpu)
    decodes = 0
    if variant.causal and batch.masks is not None:
        prompt = replace(prompt, mask="tree")
    elif variant.causal:
        prompt, decodes = replace(prompt, mask="causal"), batch.decodes
    # FlashAttention-3 takes neither masks nor an FP8 cache, and fills a tile from one head alone.
    if planner.has_fa3 and batch.max_queries > FEW_QUERIES and not is_fp8 and prompt.mask != "tree":
        prompt = replace(prompt, backend="fa3")
    if decodes:
        planner.run(decode, batch, range(decodes), run, q[:decodes], out[:decodes])
    if rest := range(decodes, len(batch.key_lengths)):
        planner.run(prompt, batch, rest, run, q[decodes:], out[decodes:])
    return out


@dataclass(frozen=True)
class _Paged(Kind):
    """A kind of layer, for either its decodes or its other requests."""

    heads: int
    kv_heads: int
    dim: int
    page: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    scale: float
    window: int | None
    soft_cap: float | None
    mask: Literal["none", "causal", "tree"]
    backend: Literal["fa2", "fa3"]
    gpu: Gpu

    def wrapper_shape(self, shape: Shape) -> Shape | None:
        """In a graph, FlashInfer sets room aside for the worst way to share the tokens out."""
        requests, tokens, group = shape.requests, shape.tokens, self.heads // self.kv_heads
        if self.backend == "fa3":  # seven integers for each tile of each head
            fits = 32 * self.heads * (blocks(tokens, _TILE) + requests) + 4096 <= _SCHEDULE
        else:
            rows = self._tile_rows((tokens - requests + 1) * group)
            fits = self._splits_fit(blocks(tokens * group, rows) + requests - 1, rows)
        return shape._replace(max_queries=0) if fits else None

    def new_wrapper(self, planner: Planner, shape: Shape | None) -> Any:
        new, workspace = planner.flashinfer.BatchPrefillWithPagedKVCacheWrapper, planner.workspace
        if not shape:
            return new(workspace, "HND", backend=self.backend)

        def integers(count: int) -> Tensor:
            return self.gpu.empty(count, dtype=torch.int32)

        requests, pages = shape.requests, blocks(shape.max_keys, self.page) + 1  # with a tree
        buffers = {
            "qo_indptr_buf": integers(requests + 1),
            "paged_kv_indptr_buf": integers(requests + 1),
            "paged_kv_indices_buf": planner.buffer(self, requests * pages, torch.int32),
            "paged_kv_last_page_len_buf": integers(requests),
        }
        if self.mask == "tree":
            size = shape.tokens * pages * self.page // 8
            buffers["custom_mask_buf"] = planner.buffer(self, size, torch.uint8)
            buffers["mask_indptr_buf"] = integers(requests + 1)
        wrapper = new(workspace, "HND", use_cuda_graph=True, backend=self.backend, **buffers)
        wrapper.reset_workspace_buffer(workspace, self.gpu.empty(_SCHEDULE, dtype=torch.uint8))
        return wrapper

    def plan(self, wrapper: Any, shape: Shape | None, layout: Layout) -> None:
        # Pages before every window may have been freed, and FlashInfer would read some of them.
        skipped, mask, window = np.zeros_like(layout.key_lengths), None, self.window
        if self.mask == "tree":  # a window counts along a branch, so it is part of the mask
            (skipped, mask), window = self._tree_mask(layout), None
        elif window:
            skipped = np.maximum(layout.key_lengths - layout.queries + 1 - window, 0) // self.page
        lengths = layout.key_lengths - skipped * self.page
        counts = -(-lengths // self.page)
        starts, pages = layout.page_lists(counts, skipped)
        last = lengths - np.maximum(counts - 1, 0) * self.page
        tables = [as_int32(column) for column in (layout.query_starts, starts, last)]
        if mask is not None:  # FlashInfer packs it on the device, by these
            tables = [table.to(mask.device, non_blocking=True) for table in tables]
        rows = self._tile_rows(layout.queries.mean() * self.heads / self.kv_heads)
        wrapper.plan(
            *tables[:2], pages, tables[2], self.heads, self.kv_heads, self.dim, self.page,
            custom_mask=mask, causal=self.mask == "causal", sm_scale=self.scale,
            window_left=window - 1 if window else -1, logits_soft_cap=self.soft_cap,
            q_data_type=self.dtype, kv_data_type=self.cache_dtype,
            # Never in a graph, whose spare blocks would then run on stale indices.
            disable_split_kv=not shape and not self._splits_fit(0, rows),
        )  # fmt: skip

    def _tile_rows(self, rows: float) -> int:
        """The tile that FlashAttention-2 takes for requests of so many tokens times a group."""
        return 16 if rows <= 16 else 64 if rows <= 64 or self.dim >= 256 else _TILE

    def _splits_fit(self, tiles: int, rows: int) -> bool:
        """Whether the workspace holds what FlashAttention-2 asks for, for tiles of these rows."""
        tiles = max(tiles, 2 * self.gpu.processors // self.kv_heads)
        return 4 * self.heads * tiles * rows * (self.dim + 1) <= WORKSPACE

    def _tree_mask(self, layout: Layout) -> tuple[Array, Tensor]:
        """The pages that each request skips, and which other keys each token sees, flattened."""
        keys, on_branch = layout.branches()
        hidden, skipped = ~on_branch, np.zeros_like(layout.key_lengths)
        if self.window:
            starts = layout.by_token(layout.key_lengths) - hidden.sum(axis=1) - self.window
            skipped = layout.least(np.maximum(starts, 0)) // self.page
            hidden |= on_branch[:, ::-1].cumsum(axis=1)[:, ::-1] > self.window
            early = layout.by_token(skipped)[:, None] * self.page
            early = early + np.arange(self.page + keys.shape[1])
            keys, hidden = np.hstack([keys, early]), np.hstack([hidden, early < starts[:, None]])
        keys = keys - layout.by_token(skipped)[:, None] * self.page
        rows = offsets(layout.by_token(layout.key_lengths - skipped * self.page))
        places = (rows[:-1, None] + keys)[hidden & (keys >= 0)]
        mask = torch.ones(rows[-1], dtype=torch.bool, device=self.gpu.device)
        return skipped, mask.index_fill_(0, layout.upload(places), False)

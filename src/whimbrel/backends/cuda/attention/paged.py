"""Launches attention: split keys for requests of few queries, tiles of queries for the rest."""

from dataclasses import dataclass

from torch import Tensor

from whimbrel.backends.cuda import tuning
from whimbrel.backends.cuda.attention.kernels import attention
from whimbrel.backends.cuda.dispatch import FEW_QUERIES
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.ops.attention import Variant
from whimbrel.ops.batch import Batch


@dataclass(frozen=True)
class Attention:
    """The operands of one layer's attention. Each kernel fills its requests' rows of `out`."""

    q: Tensor  # [tokens, heads, dim]
    cache: Tensor  # [pages, 2, kv_heads, page_size, dim]
    batch: Batch
    scale: float  # of the scores, the cache's key scale included
    variant: Variant
    out: Tensor  # like `q`

    @property
    def masks(self) -> Tensor | None:
        return self.batch.masks if self.variant.causal else None

    @property
    def padded_dim(self) -> int:
        return max(power_of_two(self.q.shape[2]), 16)

    @property
    def layer(self) -> attention.Layer:
        (_, _, kv_heads, page, dim), variant = self.cache.shape, self.variant
        rules = variant.causal, variant.window, variant.chunk, variant.soft_cap or None
        group, trees = self.q.shape[1] // kv_heads, self.masks is not None
        return attention.Layer(kv_heads, group, dim, page, *rules, trees)

    @property
    def is_plain(self) -> bool:
        """Whether this is full, causal attention, with no cap, sinks or tree."""
        variant = self.variant
        extras = variant.window, variant.chunk, variant.soft_cap or None, variant.sinks
        has_tree = self.masks is not None and self.batch.max_queries > FEW_QUERIES
        return variant.causal and not has_tree and all(extra is None for extra in extras)


def decode(gpu: Gpu, work: Attention, requests: range, tokens: int, queries: int) -> None:
    """Launch split-key attention for `requests`: `tokens` queries in all, up to `queries` each."""
    q, batch, layer = work.q, work.batch, work.layer
    heads, width = q.shape[1], work.padded_dim
    tile = tuning.decode_tile(queries * layer.group, width, q.itemsize, work.cache.itemsize)
    sequences, tiles = len(requests) * layer.kv_heads, blocks(queries * layer.group, tile.rows)
    splits, shortest = tuning.decode_splits(gpu, sequences * tiles, layer.page)
    splits = max(min(splits, blocks(batch.max_keys, shortest)), 1)
    parts, lse = gpu.empty(tokens, heads, splits, layer.dim), gpu.empty(tokens, heads, splits)
    runs, most = (requests.start, splits, shortest), 1 if queries == 1 else FEW_QUERIES
    gpu.launch(
        attention.decode, (sequences, splits, tiles), q, work.cache, work.out, parts, lse,
        batch.query_starts, batch.key_lengths, batch.page_starts, batch.pages,
        work.masks, work.variant.sinks, *runs, q.stride(0),
        work.scale, float(work.variant.scales.value),
        layer, most, tile.rows, tile.keys, width, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        together, padded = (8, 4) if splits <= 4 else (1, max(power_of_two(splits), 16))
        gpu.launch(
            attention.merge, (len(requests), blocks(heads, together), queries),
            parts, lse, work.out, batch.query_starts, batch.key_lengths, work.masks, *runs,
            layer, most, together, padded, width,
        )  # fmt: skip


def prefill(gpu: Gpu, work: Attention, tile: tuning.AttentionTile) -> None:
    """Launch tiled attention for the requests that are not decodes."""
    q, batch, layer = work.q, work.batch, work.layer
    width, requests = work.padded_dim, len(batch.key_lengths)
    tiles = (len(q) - batch.decodes) * layer.group // tile.rows + requests - batch.decodes
    gpu.launch(
        attention.prefill, (tiles * layer.kv_heads,), q, work.cache, work.out,
        batch.query_starts, batch.key_lengths, batch.page_starts, batch.pages,
        work.masks, work.variant.sinks, batch.decodes, requests, q.stride(0),
        work.scale, float(work.variant.scales.value),
        layer, tile.rows, tile.keys, width, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip

"""RoPE and paged attention through `torch_npu`, on the PyTorch back end's KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor

from whimbrel.backends.npu.limits import Limit, Limits
from whimbrel.backends.pytorch.attention import Tile, TorchAttention
from whimbrel.ops.attention import PLAIN, UNSCALED, Variant
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm

_MOST_ROTATED, _MOST_ROTATED_HEADS = 894, 999
_HEAD_DIM_UNIT, _MOST_HEAD_DIM, _MOST_HEADS, _MOST_GROUP = 16, 512, 256, 64
_MOST_KEYS = 262_144
_MASK_AS_GIVEN, _CAUSAL = 0, 3  # values of `sparse_mode`
_CAUSAL_MASK_SIZE = 2048  # whatever the lengths are


class _Call(NamedTuple):
    """One call of paged attention, for neighbouring requests that have as many queries."""

    rows: slice
    queries: int  # of each request
    arguments: dict[str, Any]  # those that every layer with this variant shares


@dataclass
class NpuAttention(TorchAttention):
    limits: Limits

    def _normalize(self, x: Tensor, norm: Norm | None) -> Tensor:
        normed: Tensor = torch_npu.npu_rms_norm(x, norm.weight, norm.eps)[0] if norm else x
        return normed

    def _rotate(self, x: Tensor, table: Tensor, batch: Batch) -> Tensor:
        is_large = x.shape[1] > _MOST_ROTATED_HEADS or x.shape[2] > _MOST_ROTATED
        if not self.limits.allow({Limit.ROTATED: is_large}):
            return super()._rotate(x, table, batch)

        def factors() -> tuple[Tensor, ...]:
            # The op is specified for factors up to 1, which YaRN's amplitude exceeds.
            rows = table[batch.positions][None, :, None]
            gain = rows.abs().amax(dim=3, keepdim=True).clamp(min=1)
            cos, sin = (torch.cat([half, half], dim=3) for half in (rows / gain).chunk(2, dim=3))
            return tuple(each.to(x.dtype) for each in (cos, sin, gain[0]))

        cos, sin, gain = self.once(batch, ("fused angles", table, x.dtype), factors)
        rotated: Tensor = torch_npu.npu_rotary_mul(x[None].contiguous(), cos, sin)[0] * gain
        return rotated

    def attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Tensor:
        if not (len(q) and self._fuses(q, cache, batch, variant)):
            return super().attention(q, cache, batch, scale, variant)
        # The op wants keys and values as two contiguous tensors. A page's keys and values are
        # neighbouring blocks, so the same memory serves as both, one block apart.
        blocks = cache.flatten(0, 1)
        keys, values = blocks[:-1], blocks[1:]
        key = "calls", len(keys), variant.causal, variant.window, variant.chunk
        outputs = []
        for call in self.once(batch, key, lambda: list(self._calls(batch, variant, len(keys)))):
            mixed, _ = torch_npu.npu_fused_infer_attention_score(
                q[call.rows].unflatten(0, (-1, call.queries)).transpose(1, 2).contiguous(),
                keys,
                values,
                input_layout="BNSD",
                num_heads=q.shape[1],
                num_key_value_heads=cache.shape[2],
                block_size=cache.shape[3],
                scale=scale,
                **call.arguments,
            )
            outputs.append(mixed.transpose(1, 2).flatten(0, 1))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).contiguous()

    def _fuses(self, q: Tensor, cache: Tensor, batch: Batch, variant: Variant) -> bool:
        _, heads, head_dim = q.shape
        cases = {
            Limit.FLOAT32: q.dtype == torch.float32,
            Limit.FP8_CACHE: cache.dtype == torch.uint8 or variant.scales != UNSCALED,
            Limit.HEAD_DIM: head_dim % _HEAD_DIM_UNIT or head_dim > _MOST_HEAD_DIM,
            Limit.HEADS: heads > min(_MOST_HEADS, _MOST_GROUP * cache.shape[2]),
            Limit.SOFT_CAP: variant.soft_cap,
            Limit.SINKS: variant.sinks is not None,
            Limit.WINDOWED_TREE: batch.masks is not None and (variant.window or variant.chunk),
        }
        return self.limits.allow(cases) and self.limits.allow(
            {Limit.KEYS: max(self.host_sizes(batch)[1]) > _MOST_KEYS}
        )

    def _calls(self, batch: Batch, variant: Variant, blocks: int) -> Iterator[_Call]:
        """Plan the calls for a batch: one for its decodes, and mostly one for each prompt."""
        starts, lengths = self.host_sizes(batch)
        counts = [end - start for start, end in pairwise(starts)]
        for count, equals in groupby(range(len(counts)), counts.__getitem__):
            run = list(equals) if count else []
            # A call may list no more pages than the cache has blocks, even where they are shared.
            pages = [self._pages_for(lengths[request]) for request in run]
            most = len(run) if sum(pages) <= blocks else blocks // max(pages)
            for first in run[:: max(most, 1)]:
                end = min(first + most, run[-1] + 1)
                rows = slice(starts[first], starts[end])
                tile = Tile(slice(first, end), rows, count, max(lengths[first:end]))
                yield _Call(rows, count, self._arguments(batch, variant, tile, lengths[first:end]))

    def _arguments(
        self, batch: Batch, variant: Variant, tile: Tile, lengths: list[int]
    ) -> dict[str, Any]:
        """The lengths, page table and mask of a tile of whole requests with these key `lengths`."""
        size, queries = self.context.page_size, tile.back
        # Pages before a window or a chunk may have been freed, so the table starts after them.
        skipped = [_first_seen(length - queries, variant) // size * size for length in lengths]
        lengths = [length - skip for length, skip in zip(lengths, skipped, strict=True)]
        width = max(self._pages_for(max(lengths)), 1)
        offsets = torch.tensor(skipped, device=self.context.device)[:, None]
        keys = offsets + self.arange(width) * size
        listed = batch.page_starts[tile.requests, None] + keys // size
        exists = keys < batch.key_lengths[tile.requests, None]
        mode, mask = _MASK_AS_GIVEN, None
        if variant.window or variant.chunk or batch.masks is not None:
            places = offsets[..., None] + self.arange(width * size)
            mask = ~self.visibility(batch, tile, variant, places)[:, None].contiguous()
        elif variant.causal and queries > 1:
            mode, mask = _CAUSAL, self._causal_mask
        return {
            "actual_seq_lengths": [queries] * len(lengths),
            "actual_seq_lengths_kv": lengths,
            "block_table": (2 * batch.pages[listed * exists] * exists).int(),
            "atten_mask": mask,
            "sparse_mode": mode,
        }

    def _pages_for(self, keys: int) -> int:
        return -(-keys // self.context.page_size)

    @cached_property
    def _causal_mask(self) -> Tensor:
        places = self.arange(_CAUSAL_MASK_SIZE)
        return places > places[:, None]


def _first_seen(position: int, variant: Variant) -> int:
    """The first key that a query at `position` sees."""
    first = position - variant.window + 1 if variant.window else 0
    if variant.chunk and variant.causal:
        first = max(first, position - position % variant.chunk)
    return max(first, 0)

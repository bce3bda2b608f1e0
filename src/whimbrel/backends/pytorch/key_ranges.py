"""Builds a `KeyRanges` on a PyTorch device, and reads the cache entries that it names."""

from dataclasses import replace

import torch
from torch import Tensor

from whimbrel.ops.attention import MASK_BITS
from whimbrel.ops.batch import Batch
from whimbrel.ops.mla import KeyRanges


def key_ranges_of(batch: Batch, page_size: int, ratio: int, window: int | None) -> KeyRanges:
    """Implement `MlaOps.key_ranges` for any PyTorch device."""
    ends = (batch.positions + 1) // ratio
    rows = torch.arange(len(ends), dtype=torch.int32, device=ends.device)
    return KeyRanges(
        ends,
        batch.max_keys // ratio,
        starts=None if window is None else (ends - window).clamp(min=0),
        tables=batch.page_starts[torch.searchsorted(batch.query_starts[1:], rows, right=True)],
        pages=batch.pages,
        stride=max(ratio // page_size, 1),
        masks=batch.masks,
        run=batch.max_queries,
    )


def some_tokens(ranges: KeyRanges, rows: slice | Tensor) -> KeyRanges:
    """Select the ranges of the tokens `rows`."""
    columns = {name: getattr(ranges, name) for name in ("starts", "ends", "tables", "masks")}
    return replace(
        ranges, **{name: each[rows] for name, each in columns.items() if each is not None}
    )


def spans(ranges: KeyRanges) -> tuple[Tensor, Tensor]:
    """The start and the end of each token's keys, both `[tokens, 1]`."""
    ends = ranges.ends.clamp(max=ranges.limit)[:, None]
    return torch.zeros_like(ends) if ranges.starts is None else ranges.starts[:, None], ends


def longest_span(ranges: KeyRanges, *, waits: bool) -> int:
    """The most keys that any token sees, if this `waits` for the device, and else a bound."""
    if not waits:
        return ranges.limit
    starts, ends = spans(ranges)
    return max([0, *(ends - starts.clamp(min=0)).flatten().tolist()])


def gather(cache: Tensor, ranges: KeyRanges, keys: Tensor, seen: Tensor) -> Tensor:
    """Read a cache at `keys` `[tokens, count]`: `[tokens, count, row]`, zeros if not `seen`."""
    if ranges.masks is not None:
        keys = _skip_hidden(keys, ranges.ends, ranges.masks)
    keys = keys * seen
    page, row = keys // cache.shape[1], keys % cache.shape[1]
    if ranges.tables is not None and ranges.pages is not None:
        listed = ranges.tables[:, None] + (page + 1) * ranges.stride - 1
        page = ranges.pages[listed * seen] * seen
    return cache[page, row].where(seen[..., None], 0)


def mask_bits(masks: Tensor) -> Tensor:
    """Unpack tree masks `[...]` to their bits `[..., MASK_BITS]`, the lowest first."""
    return bit_of(masks[..., None], torch.arange(MASK_BITS, device=masks.device))


def bit_of(words: Tensor, places: Tensor) -> Tensor:
    """Compute `words >> places & 1`. On an NPU, a shift does not broadcast its left side."""
    words, places = torch.broadcast_tensors(words, places.to(words.dtype))
    return words >> places & 1


def _skip_hidden(keys: Tensor, ends: Tensor, masks: Tensor) -> Tensor:
    """Map positions along each token's branch of a tree to where those keys are stored."""
    hidden = mask_bits(masks)
    # A hidden key displaces the branch's last keys: the token's own, and those seen in between.
    first_displaced = ends[:, None] - 1 - (1 - hidden).cumsum(dim=1)
    borders = first_displaced.masked_fill(hidden == 0, 2**31).sort(dim=1).values
    return keys + torch.searchsorted(borders, keys.long().contiguous(), right=True)

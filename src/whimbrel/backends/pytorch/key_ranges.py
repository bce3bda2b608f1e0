"""Builds and slices a `KeyRanges` on a PyTorch device."""

from dataclasses import replace

import torch

from whimbrel.ops.batch import Batch
from whimbrel.ops.mla import KeyRanges


def key_ranges_of(batch: Batch, page_size: int, ratio: int, window: int | None) -> KeyRanges:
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


def some_tokens(ranges: KeyRanges, rows: slice) -> KeyRanges:
    columns = {name: getattr(ranges, name) for name in ("starts", "ends", "tables", "masks")}
    return replace(
        ranges, **{name: each[rows] for name, each in columns.items() if each is not None}
    )

"""Converts a `KeyRanges` into kernel arguments."""

from typing import Any

from whimbrel.backends.cuda.kernels.key_ranges import Paging
from whimbrel.ops.mla import KeyRanges


def as_argument(ranges: KeyRanges) -> tuple[Any, ...]:
    limit = 2 * ranges.limit + 3  # never 1 or a multiple of 16, for which Triton would compile anew
    return ranges.starts, ranges.ends, ranges.tables, ranges.pages, ranges.masks, limit


def paging(ranges: KeyRanges, page_entries: int) -> Paging:
    return Paging(0 if ranges.tables is None else page_entries, ranges.stride)

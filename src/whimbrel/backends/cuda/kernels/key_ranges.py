"""Finds the cache entries that a token attends to. See `ops.mla.KeyRanges`.

Kernels take the ranges as the tuple `(starts, ends, tables, pages, masks, 2 · limit + 3)`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Paging:
    entries: int  # to a page; 0 if the cache is one long page
    stride: int  # pages of the table to one of the cache


@triton.jit
def span(ranges, token):
    """The first entry that `token` attends to, and the one after its last."""
    starts, ends, _, _, _, limit = ranges
    end = tl.minimum(tl.load(ends + token), (limit - 3) // 2).to(tl.int32)
    return (end * 0 if starts is None else tl.load(starts + token).to(tl.int32)), end


@triton.jit
def locate(ranges, token, j, PAGING: tl.constexpr):
    """The int64 page and the row of entries `j`, which must be in the token's range."""
    _, ends, tables, pages, masks, _ = ranges
    if masks is not None:
        mask, last = tl.load(masks + token), tl.load(ends + token) - 1
        back = last - j
        for bit in range(31):
            last += mask >> bit & 1
            back += tl.where(bit < back, mask >> bit & 1, 0)
        j = last - back
    if PAGING.entries == 0:
        page, row = (j * 0).to(tl.int64), j
    else:
        table = pages + tl.load(tables + token) + PAGING.stride - 1
        page = tl.load(table + j // PAGING.entries * PAGING.stride).to(tl.int64)
        row = j % PAGING.entries
    return page, row

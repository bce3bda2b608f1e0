"""Attention over latents, where a token's heads are the rows of one matrix product.

A set of keys travels as `(cache, ranges, chosen, count)`: with `chosen`, each token reads only the
`count` keys that are listed for it.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from whimbrel.backends.cuda.attention.kernels.attention import LOG2_E, NO_SCORE, fold
from whimbrel.backends.cuda.kernels import float8, pdl
from whimbrel.backends.cuda.kernels.entries import GROUP
from whimbrel.backends.cuda.kernels.key_ranges import locate, span


@dataclass(frozen=True)
class Row:
    """The `ops.mla.LatentFormat` that a kernel is compiled for, and the width of its values."""

    plain: int
    rotary: int
    size: int  # elements of the cache
    rotary_at: int
    mixed: int  # the values that attention mixes


@triton.jit
def share(keys, token, split, splits, BLOCK_N: tl.constexpr):
    """The start of a token's keys, and the first and last of them that this block reads."""
    _, ranges, chosen, count = keys
    start, end = span(ranges, token)
    total = end - start if chosen is None else tl.minimum(end - start, count)
    run = tl.cdiv(total, splits * BLOCK_N) * BLOCK_N
    return start, split * run, tl.minimum(split * run + run, total)


@triton.jit
def row_offsets(keys, token, start, n, ROW: tl.constexpr, PAGING: tl.constexpr):
    """Where a token's `n`-th keys are in the cache."""
    _, ranges, chosen, count = keys
    j = start + (n if chosen is None else tl.load(chosen + token * count + n))
    page, row = locate(ranges, token, j, PAGING)
    return (page * PAGING.entries + row) * ROW.size


@triton.jit
def _load_rows(
    rows, dtype: tl.constexpr, ROW: tl.constexpr, BLOCKS: tl.constexpr, SM: tl.constexpr
):
    """The plain and rotary parts of `[keys, 1]` pointers, `BLOCKS.plain` and `.rotary` wide."""
    d, r = tl.arange(0, BLOCKS.plain)[None, :], tl.arange(0, BLOCKS.rotary)[None, :]
    plain = tl.load(rows + d, d < ROW.plain, 0)
    if plain.dtype == tl.uint8:
        COUNT: tl.constexpr = (BLOCKS.plain + GROUP - 1) // GROUP
        group = tl.arange(0, COUNT)[None, :]
        scales = (rows + ROW.plain).to(tl.pointer_type(tl.float32)) + group
        scales = tl.load(scales, group * GROUP < ROW.plain, 0.0)[:, :, None]
        wide = float8.widen(plain, tl.float32, SM).reshape(
            rows.shape[0], COUNT, BLOCKS.plain // COUNT
        )
        plain = (wide * scales).reshape(plain.shape).to(dtype)
        halves = tl.load(
            (rows + ROW.rotary_at).to(tl.pointer_type(tl.int16)) + r, r < ROW.rotary, 0
        )
        rotary = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True).to(dtype)
    else:
        rotary = tl.load(rows + ROW.plain + r, r < ROW.rotary, 0)
    return plain, rotary


@triton.jit
def _absorb(
    q, state, keys, token, splits, factor,
    ROW: tl.constexpr, PAGING: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_N: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    q_plain, q_rotary = q
    mixed, mixed_rotary, peak, total = state
    start, first, last = share(keys, token, tl.program_id(2), splits, BLOCK_N)
    for begin in range(first, last, BLOCK_N):
        n = begin + tl.arange(0, BLOCK_N)
        rows = keys[0] + row_offsets(keys, token, start, tl.minimum(n, last - 1), ROW, PAGING)
        plain, rotary = _load_rows(rows[:, None], q_plain.dtype, ROW, BLOCKS, SM)
        scores = tl.dot(q_plain, plain.T, input_precision="ieee")
        scores = tl.dot(q_rotary, rotary.T, scores, input_precision="ieee")
        scores = tl.where(n[None, :] < last, scores, -float("inf"))
        weights, decay, peak, total = fold(scores, factor, peak, total)
        weights, decay = weights.to(plain.dtype), decay[:, None]
        mixed = tl.dot(weights, plain, mixed * decay, input_precision="ieee")
        if ROW.mixed > ROW.plain:
            mixed_rotary = tl.dot(weights, rotary, mixed_rotary * decay, input_precision="ieee")
    return mixed, mixed_rotary, peak, total


@triton.jit(do_not_specialize=["splits"])
def attend(
    q_plain, q_rotary, keys, more_keys, sinks, out, lse, heads, strides, splits, scale,
    ROW: tl.constexpr, PAGING: tl.constexpr, MORE_PAGING: tl.constexpr, BLOCKS: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Absorbed attention into `out` `[tokens, heads, splits, value]`, with `lse` for `merge`."""
    pdl.follow(SM)
    tiles = tl.cdiv(heads, BLOCK_H)
    token, split = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(2)
    head = tl.program_id(0) % tiles * BLOCK_H + tl.arange(0, BLOCK_H)
    d, r = tl.arange(0, BLOCKS.plain)[None, :], tl.arange(0, BLOCKS.rotary)[None, :]
    live = (head < heads)[:, None]
    q_plain += token * strides[0] + head[:, None] * strides[1] + d
    q_rotary += token * strides[2] + head[:, None] * strides[3] + r
    q = (
        tl.load(q_plain, live & (d < ROW.plain), 0.0),
        tl.load(q_rotary, live & (r < ROW.rotary), 0.0),
    )

    peak, total = tl.full((BLOCK_H,), NO_SCORE, tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head, (head < heads) & (split == 0), -float("inf")) * LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    state = tl.zeros(q[0].shape, tl.float32), tl.zeros(q[1].shape, tl.float32), peak, total
    scale *= LOG2_E
    state = _absorb(q, state, keys, token, splits, scale, ROW, PAGING, BLOCKS, BLOCK_N, SM)
    if MORE_PAGING is not None:
        state = _absorb(
            q, state, more_keys, token, splits, scale, ROW, MORE_PAGING, BLOCKS, BLOCK_N, SM
        )

    mixed, mixed_rotary, peak, total = state
    part, inverse = (token * heads + head) * splits + split, tl.where(total > 0, 1 / total, 0.0)
    out += part[:, None] * ROW.mixed
    tl.store(out + d, mixed * inverse[:, None], live & (d < ROW.plain))
    if ROW.mixed > ROW.plain:
        tl.store(out + ROW.plain + r, mixed_rotary * inverse[:, None], live & (r < ROW.rotary))
    if lse is not None:
        tl.store(lse + part, (peak + tl.log2(total)) / LOG2_E, head < heads)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts, lse, out, splits, width, BLOCK_S: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr
):
    """Join the splits of one head of one token by their log-sum-exps."""
    pdl.follow(SM)
    row, split, d = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, BLOCK_S)[:, None],
        tl.arange(0, BLOCK),
    )
    sums = tl.load(lse + row * splits + split, split < splits, -float("inf"))
    weights = tl.exp(sums - tl.maximum(tl.max(sums), NO_SCORE))
    values = tl.load(
        parts + (row * splits + split) * width + d[None, :], (weights > 0) & (d < width), 0.0
    )
    mixed = tl.sum(values.to(tl.float32) * weights, 0) / tl.maximum(tl.sum(weights), 1e-30)
    tl.store(out + row * width + d, mixed, d < width)


@triton.jit(do_not_specialize=["token", "first", "count"])
def gather(
    keys, out, token, first, count,
    ROW: tl.constexpr, PAGING: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_N: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """Dequantise `count` of the latents that `token` sees, from `first`, into rows of `out`."""
    pdl.follow(SM)
    n = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), count - 1)
    rows = keys[0] + row_offsets(keys, token, first, n, ROW, PAGING)
    plain, rotary = _load_rows(rows[:, None], out.dtype.element_ty, ROW, BLOCKS, SM)
    d, r = tl.arange(0, BLOCKS.plain)[None, :], tl.arange(0, BLOCKS.rotary)[None, :]
    out += n[:, None] * (ROW.plain + ROW.rotary)
    tl.store(out + d, plain, d < ROW.plain)
    tl.store(out + ROW.plain + r, rotary, r < ROW.rotary)


@triton.jit(do_not_specialize=["tokens", "count", "lead"])
def attend_expanded(
    q_plain, q_rotary, keys, rotary_keys, values, out, lse, tokens, count, lead, strides, scale,
    ROW: tl.constexpr, BLOCKS: tl.constexpr, FIRST: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Merges a chunk of `count` keys into one request's `out` and `lse`, by head and token.

    Here `ROW` has the sizes of one head, and `size` is the stride of `rotary_keys`. Query `t` sees
    the keys up to `t + lead`.
    """
    pdl.follow(SM)
    head, heads = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    t, j = tl.minimum(first + tl.arange(0, BLOCK_M), tokens - 1), tl.arange(0, BLOCK_N)
    d, r = tl.arange(0, BLOCKS.plain)[None, :], tl.arange(0, BLOCKS.rotary)[None, :]
    v, place = tl.arange(0, BLOCKS.mixed)[None, :], t * heads + head
    wide = t[:, None].to(tl.int64)
    plain = tl.load(q_plain + wide * strides[0] + head * strides[1] + d, d < ROW.plain, 0.0)
    rotary = tl.load(q_rotary + wide * strides[2] + head * strides[3] + r, r < ROW.rotary, 0.0)
    out += place[:, None] * ROW.mixed + v
    mixed = tl.zeros(out.shape, tl.float32)
    peak, total = tl.full((BLOCK_M,), NO_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if not FIRST:
        mixed, peak, total = (
            tl.load(out, v < ROW.mixed, 0.0),
            tl.load(lse + place) * LOG2_E,
            total + 1,
        )
    for start in range(0, tl.minimum(first + BLOCK_M + lead, count), BLOCK_N):
        key = tl.minimum(start + j, count - 1)[:, None]
        own = tl.load(keys + (head * count + key) * ROW.plain + d, d < ROW.plain, 0.0)
        shared = tl.load(rotary_keys + key * ROW.size + r, r < ROW.rotary, 0.0)
        scores = tl.dot(plain, own.T, input_precision="ieee")
        scores = tl.dot(rotary, shared.T, scores, input_precision="ieee")
        seen = (start + j)[None, :] <= tl.minimum(t + lead, count - 1)[:, None]
        weights, decay, peak, total = fold(
            tl.where(seen, scores, -float("inf")), scale * LOG2_E, peak, total
        )
        tile = tl.load(values + (head * count + key) * ROW.mixed + v, v < ROW.mixed, 0.0)
        mixed = tl.dot(weights.to(tile.dtype), tile, mixed * decay[:, None], input_precision="ieee")
    live = first + tl.arange(0, BLOCK_M) < tokens
    tl.store(out, mixed / total[:, None], live[:, None] & (v < ROW.mixed))
    tl.store(lse + place, (peak + tl.log2(total)) / LOG2_E, live)

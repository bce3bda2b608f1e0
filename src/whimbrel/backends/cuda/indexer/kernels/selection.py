"""The exact top-k of long rows, the earlier key on a tie. One block takes one row.

A sample of the row gives a threshold that somewhat more than k keys should pass. One pass lists
those, and the k-th is found among them in registers. If too few or too many pass, as where
thousands are tied, the k-th is found bit by bit over the whole row.
"""

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import pdl, ranking
from whimbrel.backends.cuda.kernels.key_ranges import span

_LOWEST = tl.constexpr(-(2**31))  # below every ordinal
_HIGHEST = tl.constexpr(2**31 - 1)  # that of a GPU's NaN


@triton.jit
def _ordinals(row, j, inside):
    return tl.where(inside, ranking.ordinal(tl.load(row + j, inside, 0.0)), _LOWEST)


@triton.jit
def _threshold(ordinals, count, slack):
    """A threshold that `count` to `count + slack` ordinals reach, or the `count`-th highest."""
    threshold, bit = tl.full((), _LOWEST, tl.int32), 31
    while bit >= 0:
        trial = threshold ^ tl.full((), 1, tl.int32) << bit
        reach = tl.sum((ordinals >= trial).to(tl.int32))
        threshold = tl.where(reach >= count, trial, threshold)
        bit = tl.where((reach >= count) & (reach <= count + slack), -1, bit - 1)
    return threshold


@triton.jit
def _emit(out, j, ordinals, threshold, written, ties):
    """Lists the keys above `threshold`, and those at it while `ties` last."""
    level = (ordinals == threshold).to(tl.int32)
    taken = (ordinals > threshold) | ((level != 0) & (tl.cumsum(level) <= ties))
    tl.store(out + written + tl.cumsum(taken.to(tl.int32)) - 1, j, taken)
    return written + tl.sum(taken.to(tl.int32)), ties - tl.sum(level)


@triton.jit
def _count_from(row, low, high, threshold, BLOCK: tl.constexpr):
    i, reach = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32)
    for start in range(low, high, BLOCK):
        reach += _ordinals(row, start + i, start + i < high) >= threshold
    return tl.sum(reach)


@triton.jit
def _count_bits(words):
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return (words + (words >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit
def _list_likely(row, marks, listed, low, high, count, BLOCK: tl.constexpr):
    """List the first `BLOCK` keys that pass the threshold, and return how many pass."""
    i, length = tl.arange(0, BLOCK), high - low
    sample = _ordinals(row, low + i // 8 * (length // (BLOCK // 8)) + i % 8, i >= 0)
    rank = ((count + BLOCK) / 2 * BLOCK / length).to(tl.int32)
    threshold = ranking.from_ordinal(_threshold(sample, rank + 1, rank // 16))

    # A bit for each key first, which costs little more than reading it. Rows are whole words long.
    first, words, bit = low // 32, tl.cdiv(high, 32), tl.arange(0, 32)[None, :]
    for start in range(first, words, BLOCK // 16):
        word = start + tl.arange(0, BLOCK // 16)
        graphs = tl.load(row + word[:, None] * 32 + bit, (word < words)[:, None]) >= threshold
        tl.store(marks + word, tl.sum(tl.where(graphs, 1 << bit, 0), 1), word < words)
    tl.debug_barrier()

    passed = 0
    for start in range(first, words, BLOCK // 8):
        word = start + tl.arange(0, BLOCK // 8)
        bits = tl.load(marks + word, word < words, 0)
        bits &= tl.where(word == first, -1 << low % 32, -1)
        bits &= tl.where(word == high // 32, ~(-1 << high % 32), -1)
        each = _count_bits(bits)
        place = passed + tl.cumsum(each) - each
        passed += tl.sum(each)
        for nth in range(tl.max(each)):
            j = word * 32 + _count_bits(~bits & bits - 1)
            tl.store(listed + place + nth, j, (nth < each) & (place + nth < BLOCK))
            bits &= bits - 1
    return passed


@triton.jit
def select(
    logits, ranges, marks, listed, out, stride, count, BLOCK: tl.constexpr, SM: tl.constexpr
):
    """Select a row's top keys. `marks` `[tokens, stride / 32]` and `listed` are scratch."""
    pdl.follow(SM)
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    origin, high = span(ranges, token)
    low = tl.maximum(origin, 0)
    row, listed, out = logits + token * stride, listed + token * BLOCK, out + token * count
    if high - low <= count:
        for start in range(0, count, BLOCK):
            j = low + start + i
            tl.store(out + start + i, tl.where(j < high, j - origin, -1), start + i < count)
        return

    j, found = low + i, high - low
    if found > BLOCK and count < BLOCK:
        found = _list_likely(row, marks + token * (stride // 32), listed, low, high, count, BLOCK)
        tl.debug_barrier()
        j = tl.load(listed + i, i < found, 0)
    if found >= count and found <= BLOCK:
        ordinals = _ordinals(row, j, i < found)
        threshold = _threshold(ordinals, count, 0)
        _emit(
            out,
            j - origin,
            ordinals,
            threshold,
            0,
            count - tl.sum((ordinals > threshold).to(tl.int32)),
        )
    else:
        threshold, written = tl.full((), _LOWEST, tl.int32), 0
        for step in range(32):
            trial = threshold ^ tl.full((), 1, tl.int32) << 31 - step
            threshold = tl.where(
                _count_from(row, low, high, trial, BLOCK) >= count, trial, threshold
            )
        above = _count_from(row, low, high, tl.minimum(threshold, _HIGHEST - 1) + 1, BLOCK)
        ties = count - tl.where(threshold == _HIGHEST, 0, above)
        for start in range(low, high, BLOCK):
            tile = _ordinals(row, start + i, start + i < high)
            written, ties = _emit(out, start + i - origin, tile, threshold, written, ties)

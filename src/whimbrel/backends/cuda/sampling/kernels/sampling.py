"""Samples a token for each row, with no sort and no synchronisation with the host.

`adjust` applies bias, penalties and masks. For rows with top-k or top-p, `shortlist` keeps the few
scores that could matter, and `find_cutoff` bisects them for the lowest that passes. `draw` adds
Gumbel noise and `choose` takes the largest. Rows are cut into chunks to fill the GPU.
"""

import math

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import pdl, ranking
from whimbrel.core import step
from whimbrel.ops.sampling import FloatParam, IntParam, Uses

_PENDING, _NOT_FINITE = tl.constexpr(step.PENDING), tl.constexpr(step.NOT_FINITE)
_FLOATS, _INTS = tl.constexpr(len(FloatParam)), tl.constexpr(len(IntParam))
_TEMPERATURE, _TOP_P, _MIN_P, _REPETITION, _FREQUENCY, _PRESENCE = (
    tl.constexpr(int(column)) for column in FloatParam
)
_TOP_K, _SEED_LOW, _SEED_HIGH, _USES = (tl.constexpr(int(column)) for column in IntParam)
_BIAS, _COUNTS, _ALLOWED = (tl.constexpr(int(flag)) for flag in Uses)

SEGMENT = tl.constexpr(128)
"""`adjust` stores the best score of each segment of this many tokens."""

# Probabilities are summed as integers, so that the order of the shortlist cannot matter.
_UNIT = tl.constexpr(2.0**40)
_LN_2 = tl.constexpr(math.log(2))


@triton.jit(do_not_specialize=["count"])
def fill_pending(tokens, req_indices, last_tokens, count, BLOCK: tl.constexpr, SM: tl.constexpr):
    pdl.follow(SM)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pending = tl.load(tokens + i, i < count, 0) == _PENDING
    tl.store(tokens + i, tl.load(last_tokens + tl.load(req_indices + i, i < count, 0)), pending)


@triton.jit
def adjust(
    logits, scores, peaks, tallies, finite, req_indices, floats, ints, bias, counts, allowed,
    stride, vocab, CHUNK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Apply bias, penalties and masks. `finite` `[rows, chunks]` counts the finite logits.

    A row that uses none of them gets no `scores`: its logits serve.
    """
    pdl.follow(SM)
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    req_index = tl.load(req_indices + row).to(tl.int64)
    uses = tl.load(ints + req_index * _INTS + _USES)
    floats += req_index * _FLOATS
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    inside = token < vocab
    x = tl.load(logits + row * stride + token, inside, -float("inf"))
    is_finite = tl.abs(x) < float("inf")
    tl.store(finite + row * tl.num_programs(1) + chunk, tl.sum(is_finite.to(tl.int32)))
    if uses & _BIAS:
        x += tl.load(bias + req_index * vocab + token, inside, 0.0)
    if uses & _COUNTS:
        seen, penalty = (
            tl.load(counts + req_index * vocab + token, inside, 0),
            tl.load(floats + _REPETITION),
        )
        x = tl.where(seen > 0, tl.where(x > 0, tl.div_rn(x, penalty), x * penalty), x)
        generated = (seen >> 1).to(tl.float32)
        x -= generated * tl.load(floats + _FREQUENCY)
        x -= tl.minimum(generated, 1.0) * tl.load(floats + _PRESENCE)
    if uses & _ALLOWED:
        words = tl.load(allowed + req_index * tl.cdiv(vocab, 32) + token // 32, inside, 0)
        x = tl.where((words >> token % 32) & 1 != 0, x, -float("inf"))
    if uses != 0:
        tl.store(scores + row * vocab + token, x, inside)
    SEGMENTS: tl.constexpr = CHUNK // SEGMENT
    peaks += (row * tl.num_programs(1) + chunk) * SEGMENTS + tl.arange(0, SEGMENTS)
    tl.store(peaks, tl.max(x.reshape(SEGMENTS, SEGMENT), 1))
    if chunk == 0:
        tl.store(tallies + 2 * row + tl.arange(0, 2), 0)


@triton.jit
def _load_scores(adjusted, row, req_index, ints, token, vocab):
    """What `adjust` made of a row's logits. `adjusted` holds its `logits`, `stride`, `scores`."""
    logits, stride, scores = adjusted
    if tl.load(ints + req_index * _INTS + _USES) != 0:
        x = tl.load(scores + row * vocab + token, token < vocab, -float("inf"))
    else:
        x = tl.load(logits + row * stride + token, token < vocab, -float("inf"))
    return x


@triton.jit
def _filters(req_index, floats, ints):
    """Temperature, top-k, top-p, and whether those need a search."""
    temperature = tl.load(floats + req_index * _FLOATS + _TEMPERATURE)
    top_k, top_p = (
        tl.load(ints + req_index * _INTS + _TOP_K),
        tl.load(floats + req_index * _FLOATS + _TOP_P),
    )
    return temperature, top_k, top_p, (temperature != 0) & ((top_k > 0) | (top_p < 1))


@triton.jit
def _load_peaks(peaks, row, vocab, CHUNK: tl.constexpr, CHUNKS: tl.constexpr):
    count, i = tl.cdiv(vocab, CHUNK) * (CHUNK // SEGMENT), tl.arange(0, CHUNKS * CHUNK // SEGMENT)
    return tl.load(peaks + row * count + i, i < count, -float("inf"))


@triton.jit
def _mass(scores):
    return (tl.exp(scores) * _UNIT).to(tl.int64)


@triton.jit
def shortlist(
    adjusted, peaks, tallies, listed, req_indices, floats, ints, vocab,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """List the scores that may pass. `tallies` are the list's length and the mass above min-p."""
    pdl.follow(SM)
    row = tl.program_id(0).to(tl.int64)
    req_index = tl.load(req_indices + row)
    temperature, top_k, top_p, searches = _filters(req_index, floats, ints)
    if searches:
        best = _load_peaks(peaks, row, vocab, CHUNK, CHUNKS)
        token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
        x = _load_scores(adjusted, row, req_index, ints, token, vocab)
        scaled = tl.div_rn(x - tl.max(best), temperature)
        kept = (token < vocab) & (scaled >= tl.log(tl.load(floats + req_index * _FLOATS + _MIN_P)))
        tl.atomic_add(
            tallies + 2 * row + 1, tl.sum(tl.where(kept, _mass(scaled), 0)), sem="relaxed"
        )
        if top_k > 0:
            # The k-th best segment is no better than the k-th best token. Half its bits will do.
            ordinals, floor = ranking.ordinal(best), tl.full((), -(2**31), tl.int64)
            for bit in range(31, 15, -1):
                trial = floor + (tl.full((), 1, tl.int64) << bit)
                floor = tl.where(tl.sum((ordinals >= trial).to(tl.int32)) >= top_k, trial, floor)
            kept &= ranking.ordinal(x) >= floor
        else:
            # Even a whole vocabulary of tokens this unlikely could not fill what top-p drops.
            kept &= scaled >= tl.log((1 - top_p) / (2 * vocab))
        ones = kept.to(tl.int32)
        begin = tl.atomic_add(tallies + 2 * row, tl.sum(ones).to(tl.int64), sem="relaxed")
        tl.store(listed + row * vocab + begin + tl.cumsum(ones) - 1, scaled, kept)


@triton.jit
def _weight_from(listed, length, floor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The number, or the mass, of the listed scores whose ordinal is at least `floor`."""
    total, lane = tl.zeros((BLOCK,), tl.int64), tl.arange(0, BLOCK)
    for start in range(0, length, BLOCK):
        x = tl.load(listed + start + lane, start + lane < length, 0.0)
        counted = (start + lane < length) & (ranking.ordinal(x) >= floor)
        total += tl.where(counted, _mass(x) if BY_MASS else 1, 0)
    return tl.sum(total)


@triton.jit
def _bisect(listed, length, needed, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The highest ordinal from which the list weighs `needed`. No score is above zero."""
    floor = tl.full((), -(2**31), tl.int32)
    if _weight_from(listed, length, 0, BY_MASS, BLOCK) >= needed:
        floor = tl.zeros((), tl.int32)
    else:
        for bit in range(30, -1, -1):
            trial = floor + (1 << bit)
            enough = _weight_from(listed, length, trial, BY_MASS, BLOCK) >= needed
            floor = tl.where(enough, trial, floor)
    return floor


@triton.jit
def find_cutoff(
    listed, peaks, tallies, bounds, req_indices, floats, ints, vocab,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """A row's `bounds` are the lowest scaled score that passes the filters, and the best score."""
    pdl.follow(SM)
    row = tl.program_id(0).to(tl.int64)
    req_index = tl.load(req_indices + row)
    _, top_k, top_p, searches = _filters(req_index, floats, ints)
    peak = tl.max(_load_peaks(peaks, row, vocab, CHUNK, CHUNKS))
    cutoff = ranking.ordinal(tl.log(tl.load(floats + req_index * _FLOATS + _MIN_P)))
    if searches:
        listed += row * vocab
        length, mass = tl.load(tallies + 2 * row).to(tl.int32), tl.load(tallies + 2 * row + 1)
        if top_k > 0:
            cutoff = tl.maximum(cutoff, _bisect(listed, length, top_k, False, CHUNK))
            mass = _weight_from(listed, length, cutoff, True, CHUNK)
        if top_p < 1:
            needed = (top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64)
            cutoff = tl.maximum(cutoff, _bisect(listed, length, needed, True, CHUNK))
    tl.store(bounds + 2 * row, ranking.from_ordinal(cutoff))
    tl.store(bounds + 2 * row + 1, peak)


@triton.jit
def _filtered(x, bounds, row, temperature):
    """Scale scores, and set those that do not pass to −∞."""
    x = tl.div_rn(x - tl.load(bounds + 2 * row + 1), temperature)
    return tl.where(x >= tl.load(bounds + 2 * row), x, -float("inf"))


@triton.jit
def apply_cutoff(
    adjusted, bounds, req_indices, floats, ints, vocab, CHUNK: tl.constexpr, SM: tl.constexpr
):
    """Make the `scores` of every row those that `draw` adds its noise to."""
    pdl.follow(SM)
    row = tl.program_id(0).to(tl.int64)
    req_index = tl.load(req_indices + row)
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = _load_scores(adjusted, row, req_index, ints, token, vocab)
    temperature = tl.load(floats + req_index * _FLOATS + _TEMPERATURE)
    if temperature != 0:
        x = _filtered(x, bounds, row, temperature)
    _, _, scores = adjusted
    tl.store(scores + row * vocab + token, x, token < vocab)


@triton.jit
def _mix(x):
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _log(x, SM: tl.constexpr):
    """The logarithm in one instruction. Near 1, its error is not relative but about 2⁻²²."""
    if SM > 0:
        x = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        x = tl.log2(x)
    return x * _LN_2


@triton.jit
def _gumbel(uniform, SM: tl.constexpr):
    """`−ln(−ln(uniform))`. The winners come from near 1, where a series is more exact."""
    gap = 1 - uniform
    series = gap * (1 + gap * (1 / 2 + gap * (1 / 3 + gap * (1 / 4))))
    return -_log(tl.where(gap < 1 / 32, series, -_log(uniform, SM)), SM)


@triton.jit
def draw(
    adjusted, bounds, winners, req_indices, positions, floats, ints, vocab,
    CHUNK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Add Gumbel noise to the scores that pass, and store the key of each chunk's best token."""
    pdl.follow(SM)
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    req_index = tl.load(req_indices + row)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    x = _load_scores(adjusted, row, req_index, ints, token, vocab)
    temperature = tl.load(floats + req_index * _FLOATS + _TEMPERATURE)
    if temperature != 0:
        seed = ints + req_index * _INTS
        position = _mix(tl.load(positions + row).to(tl.uint32) + 0x9E3779B9)
        first = _mix(tl.load(seed + _SEED_LOW).to(tl.uint32) ^ position)
        second = _mix(tl.load(seed + _SEED_HIGH).to(tl.uint32) + first)
        bits = _mix(_mix(token.to(tl.uint32) ^ first) + second)
        noise = _gumbel(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23, SM)
        x = _filtered(x, bounds, row, temperature) + noise
    ordinals = ranking.ordinal(x)  # what lies past the vocabulary is −∞, and loses a tie
    best = tl.max(ordinals)
    winner = tl.minimum(tl.min(tl.where(ordinals == best, token, vocab)), vocab - 1)
    key = ranking.key(ranking.from_ordinal(best), winner)
    tl.store(winners + row * tl.num_programs(1) + chunk, key)


@triton.jit
def choose(
    winners, finite, tokens, req_indices, ints, counts, last_tokens, chunks, vocab,
    CHUNKS: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.follow(SM)
    row, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    req_index = tl.load(req_indices + row).to(tl.int64)
    keys = tl.load(winners + row * chunks + chunk, chunk < chunks, ranking.LOWEST)
    token = ranking.index_of(tl.max(keys))
    is_finite = tl.sum(tl.load(finite + row * chunks + chunk, chunk < chunks, 0)) == vocab
    tl.store(tokens + row, tl.where(is_finite, token, _NOT_FINITE))
    tl.store(last_tokens + req_index, token)
    if tl.load(ints + req_index * _INTS + _USES) & _COUNTS:
        tl.atomic_add(counts + req_index * vocab + token, 2, sem="relaxed")

"""Chooses experts, groups tokens by expert, and sums what the experts return.

A pair is one of a token's choices: pair `p` is slot `p % top_k` of token `p // top_k`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import epilogue, pdl, ranking

_TAKEN = tl.constexpr(-(2**31))  # below every ordinal


@dataclass(frozen=True)
class Rule:
    """The settings of `ops.moe.Routing` that `route` is compiled for."""

    experts: int
    top_k: int
    normalize: bool
    scoring: str
    scale: float
    groups: int
    kept_groups: int


@triton.jit
def _score(x, among, RULE: tl.constexpr):
    """The scores of logits `x`, where `among` holds all the experts' logits."""
    if RULE.scoring == "softmax":
        peak = tl.max(among)
        scores = tl.exp(x - peak) / tl.sum(tl.exp(among - peak))
    elif RULE.scoring == "sigmoid":
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.sqrt(epilogue.softplus(x))
    return scores


@triton.jit
def _keep_groups(ranks, BY_TWO: tl.constexpr, KEPT: tl.constexpr):
    """Mask `ranks` `[groups, experts]` with −inf outside the `KEPT` best groups."""
    merits = tl.max(ranks, 1)
    if BY_TWO:
        is_best = ranks == merits[:, None]
        second = tl.max(tl.where(is_best, -float("inf"), ranks), 1)
        merits += tl.where(tl.sum(is_best.to(tl.int32), 1) > 1, merits, second)
    keys = ranking.key(merits, tl.arange(0, ranks.shape[0]))
    better = tl.sum((keys[None, :] > keys[:, None]).to(tl.int32), 1)
    return tl.where(better[:, None] < KEPT, ranks, -float("inf"))


@triton.jit
def route(
    logits, bias, table, tokens, weights, ids, stride,
    RULE: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """Choose the experts of one token in one warp, which holds `[groups, experts of a group]`."""
    pdl.follow(SM)
    TOP_K: tl.constexpr = RULE.top_k
    EACH: tl.constexpr = RULE.experts // RULE.groups
    token, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    group, member = tl.arange(0, BLOCK_G)[:, None], tl.arange(0, BLOCK_E)[None, :]
    exists, used = (group < RULE.groups) & (member < EACH), slot < TOP_K
    expert = tl.where(exists, group * EACH + member, RULE.experts)
    logits += token * stride
    x = tl.load(logits + group * EACH + member, exists, -float("inf")).to(tl.float32)
    if table is not None:
        chosen = tl.load(table + tl.load(tokens + token) * TOP_K + slot, used, 0)
    else:
        ranks = x
        if bias is not None:
            ranks = _score(x, x, RULE) + tl.load(bias + expert, exists, -float("inf"))
        if RULE.kept_groups < RULE.groups:
            ranks = _keep_groups(ranks, bias is not None and EACH > 1, RULE.kept_groups)
        ordinals = tl.where(exists, ranking.ordinal(ranks), _TAKEN)
        chosen = tl.zeros((BLOCK_K,), tl.int32)
        for nth in tl.static_range(TOP_K):
            best, ordinals = ranking.take_best(ordinals, expert)
            chosen = tl.where(slot == nth, best, chosen)
    scores = tl.where(used, _score(tl.load(logits + chosen).to(tl.float32), x, RULE), 0.0)
    if RULE.normalize:
        scores /= tl.sum(scores) + 1e-20
    tl.store(weights + token * TOP_K + slot, scores * RULE.scale, used)
    tl.store(ids + token * TOP_K + slot, chosen, used)


@triton.jit(do_not_specialize=["pairs", "tile_count"])
def group_by_expert(
    ids, order, tiles, pairs, tile_count, TILE: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr
):
    """Sorts pairs by expert into `order`, and cuts that into `tiles` of (expert, begin, end).

    An expert whose pairs begin at `b` owns the tiles from `b // TILE + expert`. That leaves some
    tiles empty, but lets every expert find its place without waiting for the others.
    """
    pdl.follow(SM)
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        chosen = tl.load(ids + start + lane, start + lane < pairs, -1)
        earlier += (chosen >= 0) & (chosen < expert)
        own += chosen == expert
    begin = tl.sum(earlier)
    end, place = begin + tl.sum(own), begin + tl.cumsum(own) - own  # each lane fills its own run
    for start in range(0, pairs, BLOCK):
        mine = tl.load(ids + start + lane, start + lane < pairs, -1) == expert
        tl.store(order + place, start + lane, mine)
        place += mine

    first = begin // TILE + expert
    last = tl.where(expert == tl.num_programs(0) - 1, tile_count, end // TILE + expert + 1)
    for start in range(first, last, BLOCK):
        tile = start + lane
        tl.store(tiles + 3 * tile, expert, tile < last)
        tl.store(tiles + 3 * tile + 1, begin + (tile - first) * TILE, tile < last)
        tl.store(tiles + 3 * tile + 2, end, tile < last)


@triton.jit
def combine(
    terms, weights, ids, shared, out, shared_stride, width,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Sum each token's `terms` `[pairs, width]` by their weights. A pair with id −1 is skipped."""
    pdl.follow(SM)
    token, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        term = tl.load(terms + pair * width + i, i < width, 0.0).to(tl.float32)
        total += tl.where(tl.load(ids + pair) >= 0, term * tl.load(weights + pair), 0.0)
    if shared is not None:
        total += tl.load(shared + token * shared_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + token * width + i, total, i < width)


@triton.jit(do_not_specialize=["tile_count"])
def compact_tiles(tiles, out, tile_count, BLOCK: tl.constexpr, SM: tl.constexpr):
    """Copy the `tiles` that have pairs to the start of `out`, and the empty ones to its end."""
    pdl.follow(SM)
    lane, used = tl.arange(0, BLOCK), 0
    for start in range(0, tile_count, BLOCK):
        tile = start + lane
        exists = tile < tile_count
        expert, begin = tl.load(tiles + 3 * tile, exists), tl.load(tiles + 3 * tile + 1, exists, 0)
        end = tl.load(tiles + 3 * tile + 2, exists, 0)
        has_pairs = (begin < end).to(tl.int32)
        before = used + tl.cumsum(has_pairs) - has_pairs
        entry = out + 3 * tl.where(begin < end, before, tile_count - 1 - (tile - before))
        tl.store(entry, expert, exists)
        tl.store(entry + 1, begin, exists)
        tl.store(entry + 2, end, exists)
        used += tl.sum(has_pairs)

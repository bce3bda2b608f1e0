"""The kernels that build and verify draft trees. One warp handles one request.

Later kernels read positions, lengths and masks before they wait, so those that write them release
nothing.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels import pdl, ranking
from whimbrel.core.step import PENDING
from whimbrel.ops.batch import Batch
from whimbrel.ops.speculation import Runs, SpeculationOps, Tree

_BLOCK = 1024
_PENDING = tl.constexpr(PENDING)
_TAKEN = tl.constexpr(-(2**31))  # below every ordinal


@dataclass
class CudaSpeculation(SpeculationOps):
    gpu: Gpu

    def grow(
        self, tree: Tree, level: int, ids: Tensor, logprobs: Tensor, vocabulary: Tensor | None
    ) -> None:
        shape, k = tree.shape, tree.shape.topk
        self.gpu.launch(
            grow, (len(tree.rows),), ids, logprobs, vocabulary,
            tree.tokens, tree.scores, tree.parents,
            tree.frontier, tree.frontier_masks, tree.frontier_rows,
            ids.stride(0), shape.first_draft_token(level), shape.draft_tokens,
            k, k if level else 0, len(ids) == len(tree.rows), level + 1 < shape.steps,
            max(power_of_two(k * k), 2), num_warps=1,
        )  # fmt: skip

    def place_frontier(self, tree: Tree, batch: Batch) -> None:
        k = tree.shape.topk
        self.gpu.launch(
            place_frontier, (len(tree.rows),), tree.tokens, tree.frontier, tree.frontier_masks,
            batch.tokens, batch.positions, tree.shape.draft_tokens, k, max(power_of_two(k), 2),
            num_warps=1,
        )  # fmt: skip

    def place_nodes(self, tree: Tree, batch: Batch, req_indices: Tensor) -> None:
        draft_tokens = tree.shape.draft_tokens
        self.gpu.launch(
            place_nodes, (len(tree.rows),), tree.tokens, tree.scores, tree.parents,
            tree.masks, tree.node_parents, tree.rows, tree.req_indices, tree.positions,
            batch.tokens, batch.positions, req_indices,
            draft_tokens, tree.shape.nodes, max(power_of_two(draft_tokens), 32), num_warps=1,
        )  # fmt: skip

    def walk(
        self, tree: Tree, depth: int, batch: Batch, sampled: Tensor, padding: int, border: int = 0
    ) -> None:
        self.gpu.launch(
            walk, (len(tree.rows),), sampled, batch.tokens, batch.positions, batch.slots,
            tree.node_parents, tree.rows, tree.req_indices, tree.positions,
            tree.accept_lens, tree.accept_index, tree.accept_rows, tree.accept_tokens,
            depth, tree.shape.steps + 1, tree.shape.nodes, padding, border, num_warps=1,
        )  # fmt: skip

    def keep_runs(self, tree: Tree, req_indices: Tensor, runs: Runs) -> None:
        self.gpu.launch(
            keep_runs, (len(req_indices),), tree.accept_lens, tree.accept_tokens, req_indices,
            runs.lens, runs.tokens, tree.shape.steps + 1, runs.tokens.stride(0), num_warps=1,
        )  # fmt: skip

    def shift_rows(self, batch: Batch, req_indices: Tensor, runs: Runs, page_size: int) -> None:
        count, window = len(batch.tokens) // max(len(req_indices), 1), batch.groups.get("window")
        self.gpu.launch(
            shift_rows, (len(req_indices),), req_indices, runs.lens,
            batch.positions, batch.key_lengths, batch.slots, batch.page_starts, batch.pages,
            *(window[:3] if window else (None,) * 3), count, page_size, num_warps=1,
        )  # fmt: skip

    def fill_latest(self, tokens: Tensor, req_indices: Tensor, runs: Runs, last_id: int) -> None:
        self.gpu.launch(
            fill_latest, (len(req_indices),), tokens, req_indices, *runs,
            tokens.shape[1], tokens.stride(0), runs.tokens.stride(0), last_id, num_warps=1,
        )  # fmt: skip

    def fill_bonus_tokens(self, tokens: Tensor, lens: Tensor, bonus: Tensor, stride: int) -> None:
        grid = (blocks(len(lens), _BLOCK),)
        self.gpu.launch(fill_bonus_tokens, grid, tokens, lens, bonus, len(lens), stride, _BLOCK)

    def fill_accept_out_cache_loc(self, index: Tensor, slots: Tensor, out: Tensor) -> None:
        grid, sizes = (blocks(len(index), _BLOCK),), (len(index), len(slots))
        self.gpu.launch(fill_accept_out_cache_loc, grid, index, slots, out, *sizes, _BLOCK)

    def compact(self, cache: Tensor, slots: Tensor, tree: Tree) -> None:
        _, *heads, page, width = cache.shape
        groups = math.prod(heads)
        self.gpu.launch(
            compact, (len(tree.rows), blocks(groups * width, _BLOCK)), cache,
            tree.accept_slots, tree.accept_lens, slots, tree.shape.nodes, groups, width, page,
            _BLOCK,
        )  # fmt: skip


@triton.jit
def _child_mask(parent_mask, distance):
    return parent_mask << distance | (1 << distance - 1) - 1


@triton.jit
def _hide(positions, mask, inside):
    """Subtract from each node's position the earlier nodes that are not its ancestors."""
    hidden = mask * 0
    for bit in range(31):
        hidden += mask >> bit & 1
    position = tl.load(positions, inside)
    tl.debug_barrier()  # several threads may hold one element
    tl.store(positions, position - hidden, inside)


@triton.jit(do_not_specialize=["first", "draft_tokens"])
def grow(
    ids, logprobs, vocabulary, tokens, scores, parents, frontier, frontier_masks, frontier_rows,
    stride, first, draft_tokens,
    K: tl.constexpr, SOURCES: tl.constexpr, ONE_ROW: tl.constexpr, MOVES: tl.constexpr,
    BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Add one level to the tree. `SOURCES` is 0 for the level below the root, and else `K`."""
    pdl.wait(SM)
    r, i = tl.program_id(0), tl.arange(0, BLOCK)
    rows, inside = r * max(SOURCES, 1) + i // K, i < max(SOURCES, 1) * K
    given = (r if ONE_ROW else rows) * stride + i % K
    token = tl.load(ids + given, inside, 0)
    if vocabulary is not None:
        token = tl.load(vocabulary + token)
    score = tl.load(logprobs + given, inside, 0.0)
    score = tl.where(score == score, tl.minimum(score, 0.0), -float("inf"))
    parent, mask, back = i * 0 - 1, i * 0, i * 0 + 1
    if SOURCES:
        parent = tl.load(frontier + r * K + i // K, inside, 0)
        mask, back = tl.load(frontier_masks + r * K + i // K, inside, 0), K - i // K
        score += tl.load(scores + r * draft_tokens + parent)
    place = r * draft_tokens + first + i
    tl.store(tokens + place, token, inside)
    tl.store(scores + place, score, inside)
    tl.store(parents + place, parent, inside)
    if MOVES:
        keys = tl.where(inside, ranking.key(score, i), -(2**63))
        rank = tl.sum((keys[None, :] > keys[:, None]).to(tl.int32), 1)
        best = inside & (rank < K)
        tl.debug_barrier()
        tl.store(frontier + r * K + rank, first + i, best)
        tl.store(
            frontier_masks + r * K + rank, _child_mask(mask, tl.where(best, rank + back, 1)), best
        )
        tl.store(frontier_rows + r * K + rank, rows, best)


@triton.jit(do_not_specialize=["draft_tokens"])
def place_frontier(
    tokens, frontier, masks, batch_tokens, positions, draft_tokens,
    K: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.wait(SM)
    r, inside = tl.program_id(0), tl.arange(0, BLOCK) < K
    row = r * K + tl.arange(0, BLOCK)
    draft_token = tl.load(frontier + row, inside, 0)
    tl.store(batch_tokens + row, tl.load(tokens + r * draft_tokens + draft_token), inside)
    _hide(positions + row, tl.load(masks + row, inside, 0), inside)


@triton.jit(do_not_specialize=["draft_tokens", "nodes"])
def place_nodes(
    tokens, scores, parents, masks, node_parents, rows, walk_indices, walk_positions,
    batch_tokens, positions, req_indices, draft_tokens, nodes,
    BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.wait(SM)
    r, i, node = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, 32)
    inside, root = i < draft_tokens, r * nodes
    ordinals = tl.where(
        inside, ranking.ordinal(tl.load(scores + r * draft_tokens + i, inside)), _TAKEN
    )
    for _ in range(nodes - 1):
        _best, ordinals = ranking.take_best(ordinals, i)
    kept = inside & (ordinals == _TAKEN)
    node_of = tl.where(kept, tl.cumsum(kept.to(tl.int32)), 0)
    tl.store(batch_tokens + root + node_of, tl.load(tokens + r * draft_tokens + i, kept), kept)

    draft_parents, mask = tl.load(parents + r * draft_tokens + i, inside, -1), node * 0
    for child in range(1, nodes):
        draft_token = tl.sum(tl.where(node_of == child, draft_parents, 0))
        parent = tl.sum(tl.where(i == draft_token, node_of, 0))
        own = _child_mask(tl.sum(tl.where(node == parent, mask, 0)), child - parent)
        mask = tl.where(node == child, own, mask)
        tl.store(node_parents + root + child, parent)
    tl.store(masks + root + node, mask, node < nodes)
    tl.store(rows + r, root)
    tl.store(walk_indices + r, tl.load(req_indices + r))
    tl.store(walk_positions + r, tl.load(positions + root))
    _hide(positions + root + node, mask, node < nodes)


@triton.jit(do_not_specialize=["depth", "path", "nodes", "padding"])
def walk(
    sampled, batch_tokens, positions, slots, node_parents, rows, req_indices, walk_positions,
    accept_lens, accept_index, accept_rows, accept_tokens, depth, path, nodes, padding,
    BORDER: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.wait(SM)
    r, node = tl.program_id(0), tl.arange(0, 32)
    root, row, token = r * nodes, tl.load(rows + r), tl.load(sampled + r)
    goes_on = (depth == 0) | (tl.load(req_indices + r) != padding)
    inside = (root + node > row) & (node < nodes)
    if BORDER:
        inside &= (tl.load(slots + row) + 1) % BORDER != 0
    holds = tl.load(batch_tokens + root + node, inside, -1) == token
    holds &= tl.load(node_parents + root + node, inside, -1) == row - root
    child = root + tl.min(tl.where(holds, node, nodes))
    tl.store(accept_index + r * path + depth, tl.where(goes_on, row, -1))
    tl.store(accept_rows + r * path + depth, row)
    if goes_on:
        tl.store(accept_tokens + r * path + depth, token)
        tl.store(accept_lens + r, depth + 1)
        if child < root + nodes:
            tl.store(rows + r, child)
            tl.store(walk_positions + r, tl.load(positions + child))
        else:
            tl.store(req_indices + r, padding)


@triton.jit(do_not_specialize=["path", "run_stride"])
def keep_runs(
    accept_lens, accept_tokens, req_indices, lens, tokens, path, run_stride, SM: tl.constexpr
):
    pdl.follow(SM)
    r, i = tl.program_id(0), tl.arange(0, 32)
    index = tl.load(req_indices + r)
    tl.store(lens + index, tl.load(accept_lens + r))
    run = tl.load(accept_tokens + r * path + i, i < path)
    tl.store(tokens + index * run_stride + i, run, i < path)


@triton.jit
def _store_slots(slots, table, places, inside, PAGE: tl.constexpr):
    tl.store(slots, tl.load(table + places // PAGE, inside, 0) * PAGE + places % PAGE, inside)


@triton.jit(do_not_specialize=["count"])
def shift_rows(
    req_indices, lens, positions, key_lengths, slots, page_starts, pages,
    window_slots, window_starts, window_pages, count, PAGE: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.wait(SM)
    r, i = tl.program_id(0), tl.arange(0, 32)
    row, inside = r * count + i, i < count
    shift = tl.maximum(tl.load(lens + tl.load(req_indices + r)) - 1, 0)
    length = tl.load(key_lengths + r) + shift
    tl.debug_barrier()  # every thread reads the length, and one writes it
    tl.store(key_lengths + r, length)
    tl.store(positions + row, tl.load(positions + row, inside, 0) + shift, inside)
    places = length - count + i
    _store_slots(slots + row, pages + tl.load(page_starts + r), places, inside, PAGE)
    if window_slots is not None:
        table = window_pages + tl.load(window_starts + r)
        _store_slots(window_slots + row, table, places, inside, PAGE)


@triton.jit(do_not_specialize=["count", "stride", "run_stride", "last_id"])
def fill_latest(
    tokens, req_indices, lens, run_tokens, last_tokens, count, stride, run_stride, last_id,
    SM: tl.constexpr,
):  # fmt: skip
    pdl.wait(SM)
    r, i, last = tl.program_id(0), tl.arange(0, 32), count - 1
    tokens, index = tokens + r * stride, tl.load(req_indices + r)
    is_pending = tl.load(tokens + last) == _PENDING
    source = i + tl.maximum(tl.load(lens + index) - 1, 0)  # in the given tokens and then the run
    given = tl.load(tokens + source, source < last, 0)
    run = run_tokens + index * run_stride + source - last
    drafted = tl.load(run, (source >= last) & (i < last), 0)
    new = tl.minimum(tl.where(i == last, tl.load(last_tokens + index), drafted), last_id)
    tl.debug_barrier()  # a thread reads what another overwrites
    tl.store(tokens + i, tl.where(source < last, given, new), is_pending & (i < count))


@triton.jit(do_not_specialize=["count", "stride"])
def fill_bonus_tokens(tokens, lens, bonus, count, stride, BLOCK: tl.constexpr, SM: tl.constexpr):
    pdl.follow(SM)
    r = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    last = tl.load(lens + r, r < count, 0) - 1
    inside = (last >= 0) & (last < stride)
    tl.store(bonus + r, tl.load(tokens + r * stride + last, inside), inside)


@triton.jit(do_not_specialize=["size", "available"])
def fill_accept_out_cache_loc(
    index, slots, out, size, available, BLOCK: tl.constexpr, SM: tl.constexpr
):
    """Gather the slots of accepted tokens. Each block recounts what earlier blocks keep."""
    pdl.follow(SM)
    start, i = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    earlier = i * 0
    for before in range(0, start, BLOCK):
        earlier += tl.load(index + before + i) != -1
    row = tl.load(index + start + i, start + i < size, -1)
    place = tl.sum(earlier) + tl.cumsum((row != -1).to(tl.int32)) - 1
    inside = (row >= 0) & (row < available)
    tl.store(out + place, tl.load(slots + row, inside), inside)


@triton.jit(do_not_specialize=["nodes"])
def compact(
    cache, sources, lens, slots, nodes, groups, width,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Move accepted entries of `cache` `[pages, groups, PAGE, width]` to the front, in order."""
    pdl.wait(SM)
    r, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    earlier = tl.arange(0, 128) * 0
    for before in range(0, r, 128):
        others = before + tl.arange(0, 128)
        earlier += tl.load(lens + others, others < r, 0)
    sources += tl.sum(earlier)
    cache += i // width * (PAGE * width) + i % width
    for node in range(1, tl.load(lens + r)):
        source = tl.load(sources + node).to(tl.int64)
        target = tl.load(slots + r * nodes + node).to(tl.int64)
        moves = (i < groups * width) & (source != target)
        entry = tl.load(cache + (source // PAGE * groups * PAGE + source % PAGE) * width, moves)
        tl.store(cache + (target // PAGE * groups * PAGE + target % PAGE) * width, entry, moves)

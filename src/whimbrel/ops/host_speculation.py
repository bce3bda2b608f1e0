"""The ops of speculation in Python, for the CPU and reference back ends.

They touch only a few dozen integers for each request.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

import numpy as np

from whimbrel.core.step import PENDING
from whimbrel.ops.batch import Batch
from whimbrel.ops.speculation import Runs, SpeculationOps, Tree
from whimbrel.ops.tensor import Array

P = ParamSpec("P")
Method = Callable[Concatenate["HostSpeculation", P], None]


def _as_host_callback(method: Method[P]) -> Method[P]:
    @wraps(method)
    def submit(self: "HostSpeculation", /, *arguments: P.args, **options: P.kwargs) -> None:
        self.submit(lambda: method(self, *arguments, **options))

    return submit


def child_mask(parent_mask: int, distance: int) -> int:
    """The tree mask of a node whose parent is `distance` slots before it.

    The node sees its parent and what its parent sees, and nothing stored between the two.
    """
    return parent_mask << distance | (1 << distance - 1) - 1


class HostSpeculation(SpeculationOps):
    """Runs each op of speculation as a host callback, so that it can be part of a recording."""

    def __init__(self, submit: Callable[[Callable[[], object]], None]) -> None:
        self.submit = submit  # runs a function in its place among the back end's ops

    @_as_host_callback
    def grow(
        self, tree: Tree, level: int, ids: Array, logprobs: Array, vocabulary: Array | None
    ) -> None:
        k, first = tree.shape.topk, tree.shape.first_draft_token(level)
        new, sources = slice(first, tree.shape.first_draft_token(level + 1)), k if level else 1
        if len(ids) < len(tree.rows) * sources:
            ids, logprobs = ids.repeat(sources, axis=0), logprobs.repeat(sources, axis=0)
        tokens = ids if vocabulary is None else vocabulary[ids]
        tree.tokens[:, new] = tokens.reshape(-1, sources * k)
        for r, choices in enumerate(logprobs.reshape(-1, sources, k).tolist()):
            parents = tree.frontier[r].tolist() if level else [-1]
            masks = tree.frontier_masks[r].tolist() if level else [0]
            scores = [
                (tree.scores[r, parent] if level else 0) + _at_most_zero(logprob)
                for parent, row in zip(parents, choices, strict=True)
                for logprob in row
            ]
            tree.scores[r, new] = scores
            tree.parents[r, new] = [parent for parent in parents for _ in range(k)]
            if level + 1 == tree.shape.steps:
                continue
            for place, best in enumerate(_best(scores, k)):
                distance = place + (k - best // k if level else 1)
                tree.frontier[r, place] = first + best
                tree.frontier_masks[r, place] = child_mask(masks[best // k], distance)
                tree.frontier_rows[r, place] = r * sources + best // k

    @_as_host_callback
    def place_frontier(self, tree: Tree, batch: Batch) -> None:
        batch.tokens[:] = np.take_along_axis(tree.tokens, tree.frontier, axis=1).ravel()
        _lower_positions(tree.frontier_masks, batch)

    @_as_host_callback
    def place_nodes(self, tree: Tree, batch: Batch, req_indices: Array) -> None:
        count = tree.shape.nodes
        for r, scores in enumerate(tree.scores.tolist()):
            node_of, masks = {-1: 0}, [0]
            for node, draft_token in enumerate(sorted(_best(scores, count - 1)), 1):
                node_of[draft_token], parent = node, node_of[int(tree.parents[r, draft_token])]
                masks.append(child_mask(masks[parent], node - parent))
                tree.node_parents[r, node] = parent
                batch.tokens[r * count + node] = tree.tokens[r, draft_token]
            tree.masks[r], tree.rows[r] = masks, r * count
        _lower_positions(tree.masks, batch)
        tree.req_indices[:], tree.positions[:] = req_indices, batch.positions[::count]

    @_as_host_callback
    def walk(
        self, tree: Tree, depth: int, batch: Batch, sampled: Array, padding: int, border: int = 0
    ) -> None:
        count, tree.accept_rows[:, depth] = tree.shape.nodes, tree.rows
        for r, token in enumerate(sampled.tolist()):
            if depth and tree.req_indices[r] == padding:
                tree.accept_index[r, depth] = -1
                continue
            row, root = int(tree.rows[r]), r * count
            tree.accept_index[r, depth], tree.accept_tokens[r, depth] = row, token
            tree.accept_lens[r] = depth + 1
            is_last = border and (batch.slots[row] + 1) % border == 0
            for child in () if is_last else range(row + 1, root + count):
                if (
                    batch.tokens[child] == token
                    and tree.node_parents[r, child - root] == row - root
                ):
                    tree.rows[r], tree.positions[r] = child, batch.positions[child]
                    break
            else:
                tree.req_indices[r] = padding

    @_as_host_callback
    def keep_runs(self, tree: Tree, req_indices: Array, runs: Runs) -> None:
        runs.lens[req_indices] = tree.accept_lens
        runs.tokens[req_indices, : tree.shape.steps + 1] = tree.accept_tokens

    @_as_host_callback
    def shift_rows(self, batch: Batch, req_indices: Array, runs: Runs, page_size: int) -> None:
        shifts = np.maximum(runs.lens[req_indices] - 1, 0)
        count = len(batch.tokens) // max(len(shifts), 1)
        batch.positions[:] += shifts.repeat(count)
        batch.key_lengths[:] += shifts
        pages, rows = divmod(batch.key_lengths[:, None] + np.arange(-count, 0), page_size)
        for group in batch.token_groups():
            found = group.pages[group.page_starts[:-1, None] + pages]
            group.slots[:] = (found * page_size + rows).ravel()

    @_as_host_callback
    def fill_latest(self, tokens: Array, req_indices: Array, runs: Runs, last_id: int) -> None:
        for own, index in zip(tokens, req_indices, strict=True):
            if own[-1] == PENDING:
                drafted = runs.tokens[index, : max(runs.lens[index] - 1, 0)]
                run = np.minimum([*drafted, runs.last_tokens[index]], last_id)
                own[:] = [*own[:-1], *run][-len(own) :]

    @_as_host_callback
    def fill_bonus_tokens(self, tokens: Array, lens: Array, bonus: Array, stride: int) -> None:
        bonus[: len(lens)] = tokens[np.arange(len(lens)) * stride + lens - 1]

    @_as_host_callback
    def fill_accept_out_cache_loc(self, index: Array, slots: Array, out: Array) -> None:
        kept = slots[index[index != -1]]
        out[: len(kept)] = kept

    @_as_host_callback
    def compact(self, cache: Array, slots: Array, tree: Tree) -> None:
        leading = np.arange(tree.shape.nodes) < tree.accept_lens[:, None]
        targets = slots[leading.ravel()]
        rows = cache.reshape(-1, cache.shape[2]) if cache.ndim == 3 else cache
        rows[targets] = rows[tree.accept_slots[: len(targets)]]


def _at_most_zero(logprob: float) -> float:
    """Clamp a draft's logprob, NaN included, so that no child can outrank its parent."""
    return -math.inf if math.isnan(logprob) else min(logprob, 0.0)


def _best(scores: list[float], count: int) -> list[int]:
    """The indices of the `count` highest scores, the lower index first on a tie."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])[:count]


def _lower_positions(masks: Array, batch: Batch) -> None:
    batch.positions[:] -= np.bitwise_count(masks.ravel())

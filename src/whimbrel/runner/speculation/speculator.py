"""A cycle of speculation: draft a tree, verify it, walk it, and keep what was accepted.

The walk samples each node exactly as a plain step would, and goes on only if a child holds that
token. So speculation changes no answer, greedy or sampled.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from whimbrel.core.cache import CacheKind
from whimbrel.core.step import PENDING, Chunks, StepPlan, StepResult, Wait
from whimbrel.models.drafts.dflash import DFlash
from whimbrel.ops.batch import Batch
from whimbrel.ops.speculation import Tree, TreeShape
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.ops.tree import new_tree
from whimbrel.runner.inputs import Inputs
from whimbrel.runner.microbatch import Overlapped
from whimbrel.runner.runner import Runner
from whimbrel.runner.scores import assign_logprobs, score
from whimbrel.runner.speculation.block import BlockDrafter
from whimbrel.runner.speculation.drafter import Drafter, NgramDrafter
from whimbrel.runner.speculation.hybrid import HybridDrafter
from whimbrel.runner.speculation.loading import Speculation
from whimbrel.runner.speculation.neural import NeuralDrafter
from whimbrel.runner.speculation.pending import PendingRuns
from whimbrel.runner.speculation.policy import Policy
from whimbrel.runner.speculation.recurrence import RecurrentCall, commit_rows, keeping_rows

_LONGEST_PAUSE = 16  # steps

Advance = Callable[[int, int], Array | None]
"""A function that gives a request's constraint a token, and returns the next mask unless late."""


class _Scored(NamedTuple):
    """The model's pass over a tree."""

    batch: Batch
    logits: Tensor  # [requests · nodes, vocab]
    recurrent_calls: tuple[RecurrentCall, ...]


class Speculator:
    """Decides when to speculate and how deep, and runs those steps in place of the runner."""

    def __init__(self, speculation: Speculation, runner: Runner, *, adaptive: bool) -> None:
        self._runner, self._graphs, self._ops = runner, runner.graphs, runner.graphs.ops
        self._caches, full = speculation.caches, speculation.shape
        self._shapes = [_shallower(full, depth) for depth in range(1, full.steps + 1)]
        one_pass = isinstance(speculation.draft, DFlash)
        self._policy = Policy(self._shapes, self._ops.free_rows, one_pass) if adaptive else None
        self._misses = self._pause = 0
        self._trees: dict[tuple[int, TreeShape], Tree] = {}
        requests = self._graphs.capacity.max_num_seqs
        self._zeros = self._ops.zeros((requests,), np.int32)
        self._border = self._graphs.capacity.page_size * speculation.takes_snapshots
        self._pending = PendingRuns(runner, full)
        self._drafter = _new_drafter(speculation, runner, self._pending)
        # Whether a cycle must wait until the host has read every step. Micro-batches have key
        # lengths of their own, which the device does not move.
        self.drains = self._drafter.needs_history or isinstance(runner.model, Overlapped)
        self._depth = 0  # of the last cycle
        self._read_at = 0.0
        self._was_held_up = False  # the step in flight, while the next one was being recorded

    def choose(self, requests: int) -> TreeShape | None:
        """The best tree for the next step of so many requests, or `None` for a plain step."""
        if self._pause or not requests:
            self._pause = max(self._pause - 1, 0)
            return None
        depth, deepest = len(self._shapes), len(self.shapes_for(requests))
        if self._policy:  # it goes by a clock, so the replica's rank 0 decides
            (depth,), *_ = self._runner.replica.exchange([self._policy.depth(requests, deepest)])
        return self._shapes[depth - 1] if 0 < depth <= deepest else None

    def shapes_for(self, requests: int) -> list[TreeShape]:
        """The trees that a step of so many requests has room for, from the shallowest on."""
        return [shape for shape in self._shapes if self._fits(requests, shape)]

    def note_miss(self) -> None:
        """Record that a tree was chosen for a step that ran plain, and so waited for nothing."""
        if self._ops.steps_ahead and self._policy:
            self._misses += 1
            self._pause = min(self._misses // 2, _LONGEST_PAUSE)

    def timed(
        self, plan: StepPlan, wait: Wait, started: float, depth: int = 0, setup: float = 0.0
    ) -> Wait:
        """Wrap a step's `wait`, so that the policy learns what it gave and how long it took."""

        def wait_and_note() -> StepResult:
            result = wait()
            since, self._read_at = max(started, self._read_at), time.perf_counter()
            if self._policy and plan.only_decodes and not self._was_held_up:
                lens = list(map(len, result.tokens))
                self._policy.note(depth, lens, self._read_at - since, setup)
            self._was_held_up = False
            return result

        return wait_and_note

    def note_filled(self, kind: CacheKind, pages: Sequence[int]) -> None:
        """Record that pages were filled from elsewhere, in the model's caches alone."""
        self._drafter.note_filled(kind, pages)

    def observe(self, plan: StepPlan) -> None:
        """Take note of a plan that is about to run, with or without speculation."""
        self._runner.page_tables.apply(plan)
        self._runner.state_pages.apply(plan)
        self._drafter.observe(plan)

    def launch(
        self, plan: StepPlan, shape: TreeShape, masks: Mapping[int, Array], advance: Advance
    ) -> Wait | None:
        """Start a cycle as `Runner.launch` starts a step; or return `None` if nothing is drafted.

        Unless it `drains` or has `masks`, this waits for nothing on the device.
        """
        started, chunks = time.perf_counter(), plan.chunks
        if not self._drafter.prepare(chunks, shape.steps, self._depth if plan.slack else 0):
            return None
        prepared, self._misses, self._depth = time.perf_counter(), 0, shape.steps
        rows = 1 + max(shape.tail, plan.slack)  # of a request, in any pass
        size = self._graphs.padded_size(len(chunks), rows) or len(chunks)
        if (size, shape) not in self._trees:
            self._trees[size, shape] = new_tree(self._ops, size, shape)
            self._was_held_up = PENDING in chunks.tokens
        tree = self._trees[size, shape]
        self._pending.start(plan)
        self._drafter.draft(chunks, tree)

        self._runner.sampling_states.allow(plan, masks)
        tokens = [0] * (len(chunks) * shape.nodes)
        tokens[:: shape.nodes] = chunks.tokens  # the roots; the device fills in the rest
        nodes = self._graphs.pad(Chunks.uniform(chunks.req_indices, chunks.starts, tokens), size)
        if masks:
            scored = self._graphs.replay(nodes, partial(self._score, tree), ("score", shape))
            self._accept(tree, scored, partial(self._follow_grammars, plan, masks, advance))
            logits = scored.logits
        else:
            logits = self._graphs.replay(nodes, partial(self._verify, tree), ("verify", shape))
        wait = self._collect(plan, tree, logits)
        return self.timed(plan, wait, prepared, shape.steps, prepared - started)

    def _fits(self, requests: int, shape: TreeShape) -> bool:
        in_budget = requests * (1 + shape.tail) <= self._graphs.capacity.step_tokens
        return in_budget and self._ops.recorded_size(requests * shape.nodes) is not None

    def _verify(self, tree: Tree, inputs: Inputs) -> Tensor:
        scored = self._score(tree, inputs)
        self._accept(tree, scored)
        self._pending.keep(tree, inputs)
        return scored.logits

    def _score(self, tree: Tree, inputs: Inputs) -> _Scored:
        ops, model = self._ops, self._runner.model
        masks = ops.view(tree.masks, (-1,)) if tree.shape.topk > 1 else None
        batch = replace(self._pending.follow(inputs, latest=1).batch, masks=masks, output_rows=None)
        ops.speculation.place_nodes(tree, batch, inputs.sample_indices)
        with self._runner.adapters.applied(), keeping_rows(ops, batch, self._zeros) as calls:
            logits = model.logits(model(batch))
        return _Scored(batch, logits, tuple(calls))

    def _accept(
        self, tree: Tree, scored: _Scored, between: Callable[[Tree, Tensor], None] | None = None
    ) -> None:
        ops, trees, sample = self._ops, self._ops.speculation, self._runner.sample
        batch, logits, recurrent_calls = scored
        padding = self._graphs.capacity.max_num_seqs
        for depth in range(tree.shape.steps + 1):
            sampled = sample(
                ops.tensor.take_rows(logits, tree.rows), tree.req_indices, tree.positions
            )
            trees.walk(tree, depth, batch, sampled, padding, self._border)
            if between:
                between(tree, sampled)
        commit_rows(recurrent_calls, tree.accept_lens)
        if tree.shape.topk == 1:  # a chain is in its place already
            return
        for kind, group in batch.groups.items():
            if caches := [cache for cache in self._caches if cache.spec.kind == kind]:
                index = ops.view(tree.accept_index, (-1,))
                trees.fill_accept_out_cache_loc(index, group.slots, tree.accept_slots)
                for cache in caches:
                    trees.compact(cache.storage, group.slots, tree)

    def _follow_grammars(
        self,
        plan: StepPlan,
        masks: Mapping[int, Array],
        advance: Advance,
        tree: Tree,
        sampled: Tensor,
    ) -> None:
        """Advance the grammars by one level of the walk. They live on the host, so this waits."""
        walking, tokens = (self._ops.read(each)().tolist() for each in (tree.req_indices, sampled))
        going_on = {}
        for row, request in enumerate(plan.requests):
            # A walk that ended became padding, and a late mask ends one.
            if walking[row] == plan.chunks.req_indices[row] and request.id in masks:
                if (mask := advance(request.id, tokens[row])) is not None:
                    going_on[request.id] = mask
                else:
                    walking[row] = self._graphs.capacity.max_num_seqs
                    self._ops.write(tree.req_indices, np.array(walking, np.int32))
        self._runner.sampling_states.allow(plan, going_on)

    def _collect(self, plan: StepPlan, tree: Tree, logits: Tensor) -> Wait:
        """Start copying a cycle's result to the host, before the next pass overwrites it."""
        ops, count = self._ops, len(plan.chunks)
        copies = [ops.read(each[:count]) for each in (tree.accept_index, tree.accept_tokens)]
        scores = None
        if (top := self._runner.sampling_states.max_top_logprobs(plan.chunks)) is not None:
            paths = tree.accept_rows, tree.accept_tokens
            rows, chosen = (ops.view(each[:count], (-1,)) for each in paths)
            scores = score(ops, ops.tensor.take_rows(logits, rows), chosen, top)

        def wait() -> StepResult:
            index, tokens = (copy() for copy in copies)
            visited = index >= 0
            runs = [row[own].tolist() for row, own in zip(tokens, visited, strict=True)]
            result = StepResult(runs)
            if scores:
                assign_logprobs(list(compress(scores(), visited.flat)), plan, result)
            self._drafter.note_accepted(plan.chunks, list(map(len, runs)))
            return result

        return wait


def _new_drafter(speculation: Speculation, runner: Runner, pending: PendingRuns) -> Drafter:
    draft, graphs, shape = speculation.draft, runner.graphs, speculation.shape
    if draft is None:
        return NgramDrafter(graphs.ops)
    if isinstance(draft, DFlash):
        return BlockDrafter(draft, speculation.features, graphs, shape, pending)
    if speculation.draft_has_state:
        return HybridDrafter(draft, graphs, runner.state_pages, shape, pending)
    return NeuralDrafter(draft, speculation.features, graphs, shape, pending)


def _shallower(full: TreeShape, depth: int) -> TreeShape:
    shape = full._replace(steps=depth)
    return shape._replace(
        nodes=1 + min(-(-(full.nodes - 1) * depth // full.steps), shape.draft_tokens)
    )

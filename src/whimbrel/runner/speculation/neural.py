"""Drafts with a neural network: a smaller model, an EAGLE head or an MTP layer.

The draft's cache shares the model's page tables, and is filled only in steps that speculate.
Plain steps therefore cost nothing more, apart from keeping the features that a head reads.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from whimbrel.core.cache import CacheKind
from whimbrel.core.step import PENDING, Chunks, StepPlan
from whimbrel.layers.scope import Cache
from whimbrel.models import Model
from whimbrel.models.base import Tap
from whimbrel.models.drafts import Draft
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch
from whimbrel.ops.speculation import Tree, TreeShape
from whimbrel.ops.tensor import Tensor
from whimbrel.runner.graph_runner import GraphRunner
from whimbrel.runner.inputs import Inputs
from whimbrel.runner.speculation.drafter import Drafter
from whimbrel.runner.speculation.pending import PendingRuns


class FeatureKeeper(Model):
    """A model that also stores, for every token, the feature that a head drafts from."""

    def __init__(self, model: Model, draft: Draft, ops: Backend, features: Cache) -> None:
        self._model, self._draft, self._ops, self._features = model, draft, ops, features

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        ops, taps, states = self._ops, self._draft.taps, {}

        def keep(layer: int, residual: Tensor) -> None:
            if layer in taps:
                states[layer] = ops.tensor.join([residual])

        if taps:
            hidden = self._model(batch, keep)
            features = self._draft.fuse([states[layer] for layer in taps])
        else:
            hidden = features = self._model(replace(batch, output_rows=None))
            if batch.output_rows is not None:
                hidden = ops.tensor.take_rows(hidden, batch.output_rows)
        ops.tensor.put_rows(features, _as_rows(ops, self._features), batch.slots)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)


class NeuralDrafter(Drafter):
    """Drafts by running a draft model, whose KV cache it first brings up to date.

    A head's row `i` takes feature `i` and token `i + 1`, so it runs one row behind the model.
    """

    def __init__(
        self,
        draft: Draft,
        features: Cache | None,
        graphs: GraphRunner,
        shape: TreeShape,
        pending: PendingRuns,
    ) -> None:
        """`graphs` is the runner of the model that is drafted for."""
        super().__init__()
        ops, capacity = graphs.ops, graphs.capacity
        dp_sync = graphs.dp_sync if draft.spans_replicas else None
        self._graphs = graphs.draft = GraphRunner(
            ops, capacity, graphs.tables, graphs.page_tables, dp_sync, self._extend
        )
        self._draft, self._features, self._ops, self._pending = draft, features, ops, pending
        self._table, self._page_size = graphs.page_tables["full"], capacity.page_size
        self._behind = int(features is not None)
        self._widest = 1  # the rows of a request that the coming cycle may have to catch up on
        self._slack = 0  # the places by which the device may move that cycle's rows on
        self._moved: set[int] = set()  # the request indices for which `_done` lacks that
        self._done: dict[int, int] = {}  # by request index: the rows in the draft's cache
        # By page: for how many of its tokens the draft's cache holds a row.
        self._filled = np.zeros(capacity.groups[0].pages, np.int16)
        rows = capacity.max_num_seqs * shape.topk, draft.width
        self._carried = ops.zeros(rows, ops.activation_dtype)  # between levels
        self._zeros = ops.zeros((capacity.max_num_seqs * shape.tail,), "int32")
        # Now, so that a draft that the back end cannot run is refused at the start.
        self._graphs.run(self._graphs.pad(Chunks(), 1), self._extend)

    def observe(self, plan: StepPlan) -> None:
        super().observe(plan)
        chunks, new = plan.chunks, {each.req_index for each in plan.new_requests}
        size = self._page_size
        for req_index, start, length in zip(
            chunks.req_indices, chunks.starts, chunks.lengths, strict=True
        ):
            if req_index in new:
                self._done[req_index] = max(start - self._behind, 0)
            # A page that the step starts to write in has lost what it held before.
            first, end = -(-start // size), -(-(start + length + plan.slack + plan.tail) // size)
            if first < end:
                self._filled[self._table.row(req_index)[first:end]] = 0

    def note_filled(self, kind: CacheKind, pages: Sequence[int]) -> None:
        if kind == "full":
            self._filled[list(pages)] = 0

    def note_accepted(self, chunks: Chunks, lens: Sequence[int]) -> None:
        for req_index, length in zip(chunks.req_indices, lens, strict=True):
            if req_index in self._moved:
                self._advance(req_index, self._done[req_index] + length - 1)
        self._moved.clear()

    def prepare(self, chunks: Chunks, depth: int, slack: int) -> bool:
        ends = self._ends(chunks)
        self._slack, self._moved = slack, set(chunks.req_indices if slack else ())
        self._widest = min(max(depth, slack) + 1, *ends)
        for req_index, end in zip(chunks.req_indices, ends, strict=True):
            done = self._valid_rows(req_index)
            self._catch_up(req_index, done, end - 1 if end + slack - done > self._widest else done)
        return True

    def draft(self, chunks: Chunks, tree: Tree) -> None:
        self._run_latest(chunks, len(tree.rows), partial(self._level, tree, 0), (0, tree.shape))
        ends, topk = self._ends(chunks), tree.shape.topk
        for level in range(1, tree.shape.steps):
            offset = (level - 1) * topk
            starts, tokens = [end + offset for end in ends], [0] * (topk * len(ends))
            rows = Chunks.uniform(chunks.req_indices, starts, tokens)
            padded = self._graphs.pad(rows, len(tree.rows), offset)
            self._graphs.replay(padded, partial(self._level, tree, level), (level, tree.shape))

    def _run_latest(
        self, chunks: Chunks, size: int, work: Callable[[Inputs], object], key: Hashable
    ) -> None:
        """Replay `work` on the rows that `prepare` has left, as many for each request."""
        req_indices, ends, width = chunks.req_indices, self._ends(chunks), self._widest
        requests = list(zip(req_indices, ends, strict=True))
        if len(chunks) * width > self._ops.free_rows:  # else one recording serves all widths
            width = self._slack + max(end - self._done[req_index] for req_index, end in requests)
        tokens = []
        for req_index, end in requests:
            tokens += self._tokens(req_index, end - width, end)
        rows = Chunks.uniform(req_indices, [end - width for end in ends], tokens)
        follow = partial(self._pending.follow, latest=width, last_id=self._draft.last_id)
        self._graphs.replay(self._graphs.pad(rows, size), lambda it: work(follow(it)), key)
        for req_index, end in requests:
            self._advance(req_index, end)

    def _ends(self, chunks: Chunks) -> list[int]:
        """The rows that each request's draft cache must hold before it can draft."""
        return [start + 1 - self._behind for start in chunks.starts]

    def _tokens(self, req_index: int, start: int, end: int) -> list[int]:
        """The input tokens of the draft's rows `[start, end)`. The last may be `PENDING`."""
        tokens = self._histories[req_index][start + self._behind : end + self._behind]
        known = [min(token, self._draft.last_id) for token in tokens]
        return known + [PENDING] * (end - start - len(known))

    def _valid_rows(self, req_index: int) -> int:
        """The rows that the draft's cache holds. Whoever computed a shared page may have none."""
        done, size = self._done[req_index], self._page_size
        filled = self._filled[self._table.row(req_index)[: done // size + 1]]
        whole = int((filled < size).argmax())
        return done if filled[whole] == size else min(done, whole * size + int(filled[whole]))

    def _catch_up(self, req_index: int, done: int, end: int) -> None:
        """Run the rows `[done, end)` through the draft, eagerly."""
        step_tokens = self._graphs.capacity.step_tokens
        for start in range(done, end, step_tokens):
            tokens = self._tokens(req_index, start, min(start + step_tokens, end))
            self._graphs.run(Chunks.uniform([req_index], [start], tokens), self._extend)
        self._advance(req_index, end)

    def _advance(self, req_index: int, done: int) -> None:
        self._done[req_index] = done
        pages, (whole, rest) = self._table.row(req_index), divmod(done, self._page_size)
        self._filled[pages[:whole]] = self._page_size
        if rest:
            self._filled[pages[whole]] = max(self._filled[pages[whole]], rest)

    def _extend(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return self._draft(inputs.batch, self._features_of(inputs.batch))

    def _features_of(self, batch: Batch) -> Tensor | None:
        kept = self._features
        return kept and self._ops.tensor.take_rows(_as_rows(self._ops, kept), batch.slots)

    def _level(self, tree: Tree, level: int, inputs: Inputs) -> None:
        ops, shape = self._ops, tree.shape
        if level == 0:
            hidden, carried = self._extend(inputs)
        else:
            masks = ops.view(tree.frontier_masks, (-1,)) if shape.topk > 1 else None
            batch = replace(self._pending.follow(inputs).batch, masks=masks, output_rows=None)
            ops.speculation.place_frontier(tree, batch)
            parents = ops.view(tree.frontier_rows, (-1,))
            hidden, carried = self._draft(
                batch, self._features and ops.tensor.take_rows(self._carried, parents)
            )
        if self._features and level + 1 < shape.steps:
            ops.tensor.put_rows(carried, self._carried[: carried.shape[0]])
        self._grow(tree, level, hidden)

    def _grow(self, tree: Tree, level: int, hidden: Tensor) -> None:
        ids, logprobs = self._likeliest(hidden, tree.shape.topk)
        self._ops.speculation.grow(tree, level, ids, logprobs, self._draft.vocabulary)

    def _likeliest(self, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The draft's ids and logprobs `[rows, count]`."""
        zeros = self._zeros[: hidden.shape[0]]  # the op scores one given token too
        ids, logprobs, _ = self._ops.sampling.logprobs(self._draft.logits(hidden), zeros, count)
        return ids[:, 1:], logprobs[:, 1:]


def _as_rows(ops: Backend, cache: Cache) -> Tensor:
    return ops.view(cache.storage, (-1, *cache.spec.entry_shape))

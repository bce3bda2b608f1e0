"""Drafts with a network: a smaller model, an EAGLE head or an MTP layer.

The draft's cache shares the model's page tables, and is filled only when guesses are wanted. Plain
steps therefore cost nothing more, apart from keeping the features that a head reads.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from whimbrel.core.step import Chunk, StepPlan
from whimbrel.layers.scope import Cache
from whimbrel.models import Model
from whimbrel.models.base import Tap
from whimbrel.models.drafts import Draft
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch
from whimbrel.ops.speculation import Tree, TreeShape
from whimbrel.ops.tensor import Tensor
from whimbrel.runner.graph_runner import GraphRunner
from whimbrel.runner.inputs import Inputs, padding_chunk
from whimbrel.runner.speculation.drafter import Drafter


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
    """A head's row `i` takes feature `i` and token `i + 1`, so it runs one behind the model."""

    def __init__(
        self, draft: Draft, features: Cache | None, graphs: GraphRunner, shape: TreeShape
    ) -> None:
        """`graphs` are the model's."""
        dp_sync = graphs.dp_sync if draft.spans_replicas else None
        graphs = GraphRunner(graphs.ops, graphs.capacity, graphs.tables, dp_sync, self._extend)
        self._draft, self._features, self._graphs, self._ops = draft, features, graphs, graphs.ops
        self._behind = int(features is not None)
        self._widest = 1  # the rows of a request that the coming cycle may have to catch up on
        self._done: dict[int, int] = {}  # by seat: the rows that are in the draft's cache
        self._pages_seen: dict[int, int] = {}  # by seat
        self._filled: set[int] = set()  # the pages that hold a row for each of their tokens
        rows = graphs.capacity.max_num_seqs * shape.topk, draft.width
        self._carried = self._ops.zeros(rows, self._ops.activation_dtype)  # between levels
        self._zeros = self._ops.zeros(rows[:1], "int32")
        # Now, so that a draft that the back end cannot run is refused at the start.
        graphs.run([padding_chunk(graphs.capacity)], self._extend)

    def observe(self, plan: StepPlan) -> None:
        size, arrived = (
            self._graphs.capacity.page_size,
            {each.req_index for each in plan.new_requests},
        )
        for chunk in plan.chunks:
            if chunk.req_index in arrived:
                self._pages_seen[chunk.req_index] = chunk.start // size
                self._done[chunk.req_index] = max(chunk.start - self._behind, 0)
            self._filled.difference_update(chunk.pages[self._pages_seen[chunk.req_index] :])
            self._pages_seen[chunk.req_index] = len(chunk.pages)

    def prepare(self, chunks: Sequence[Chunk], depth: int) -> int:
        capacity = self._graphs.capacity
        self._widest = min(depth + 1, *map(self._end, chunks))
        for chunk in chunks:
            done, end = self._done[chunk.req_index], self._end(chunk)
            full = chunk.pages[: done // capacity.page_size]
            if not self._filled.issuperset(full):  # whoever computed that prefix drafted nothing
                done = [page in self._filled for page in full].index(False) * capacity.page_size
            if end - done > self._widest:
                for start in range(done, end - 1, capacity.step_tokens):
                    rows = self._rows(chunk, start, min(start + capacity.step_tokens, end - 1))
                    self._graphs.run([rows], self._extend)
                done = end - 1
            self._advance(chunk, done)
        return depth

    def draft(self, chunks: Sequence[Chunk], tree: Tree) -> None:
        capacity, k, ends = self._graphs.capacity, tree.shape.topk, list(map(self._end, chunks))
        padding, width = len(tree.rows) - len(chunks), self._widest
        if len(chunks) * width > self._ops.free_rows:  # else one recording serves all widths
            width = max(end - self._done[c.req_index] for c, end in zip(chunks, ends, strict=True))
        batch = [
            self._rows(chunk, end - width, end) for chunk, end in zip(chunks, ends, strict=True)
        ]
        batch += [padding_chunk(capacity, width)] * padding
        self._graphs.replay(batch, partial(self._level, tree, 0), (0, tree.shape))
        for chunk, end in zip(chunks, ends, strict=True):
            self._advance(chunk, end)
        for level in range(1, tree.shape.steps):
            offset = (level - 1) * k
            batch = [
                replace(c, start=end + offset, tokens=[0] * k)
                for c, end in zip(chunks, ends, strict=True)
            ]
            batch += [padding_chunk(capacity, k, offset)] * padding
            self._graphs.replay(batch, partial(self._level, tree, level), (level, tree.shape))

    def _end(self, chunk: Chunk) -> int:
        return chunk.start + 1 - self._behind

    def _rows(self, chunk: Chunk, start: int, end: int) -> Chunk:
        tokens = chunk.history[start + self._behind : end + self._behind]
        return replace(
            chunk, start=start, tokens=[min(token, self._draft.last_id) for token in tokens]
        )

    def _advance(self, chunk: Chunk, done: int) -> None:
        self._done[chunk.req_index] = done
        self._filled.update(chunk.pages[: done // self._graphs.capacity.page_size])

    def _extend(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        batch, kept = inputs.batch, self._features
        return self._draft(
            batch, kept and self._ops.tensor.take_rows(_as_rows(self._ops, kept), batch.slots)
        )

    def _level(self, tree: Tree, level: int, inputs: Inputs) -> None:
        ops, shape = self._ops, tree.shape
        if level == 0:
            hidden, carried = self._extend(inputs)
        else:
            masks = ops.view(tree.frontier_masks, (-1,)) if shape.topk > 1 else None
            batch = replace(inputs.batch, masks=masks, output_rows=None)
            ops.speculation.place_frontier(tree, batch)
            parents = ops.view(tree.frontier_rows, (-1,))
            hidden, carried = self._draft(
                batch, self._features and ops.tensor.take_rows(self._carried, parents)
            )
        if self._features and level + 1 < shape.steps:
            ops.tensor.put_rows(carried, self._carried[: carried.shape[0]])
        zeros = self._zeros[: hidden.shape[0]]  # the op scores one given token too
        ids, logprobs, _ = ops.sampling.logprobs(self._draft.logits(hidden), zeros, shape.topk)
        ops.speculation.grow(tree, level, ids[:, 1:], logprobs[:, 1:], self._draft.vocabulary)


def _as_rows(ops: Backend, cache: Cache) -> Tensor:
    return ops.view(cache.storage, (-1, *cache.spec.entry_shape))

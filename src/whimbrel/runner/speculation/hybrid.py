"""Drafts with a smaller model that has recurrent layers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from whimbrel.core.cache import CacheKind
from whimbrel.core.step import Chunks, StepPlan
from whimbrel.models.drafts import Draft
from whimbrel.ops.speculation import Tree, TreeShape
from whimbrel.runner.graph_runner import GraphRunner
from whimbrel.runner.inputs import Inputs
from whimbrel.runner.speculation.neural import NeuralDrafter
from whimbrel.runner.speculation.pending import PendingRuns
from whimbrel.runner.speculation.recurrence import keeping_rows
from whimbrel.runner.states import StatePages


class HybridDrafter(NeuralDrafter):
    """Drafts a chain, while its state takes in only confirmed tokens, and each of them once.

    Its state shares the model's pages, so snapshots hold it too, as far as it had come. It reads
    prompts together with the model, or their snapshots would hold none of it.
    """

    needs_history = True

    def __init__(
        self,
        draft: Draft,
        graphs: GraphRunner,
        states: StatePages,
        shape: TreeShape,
        pending: PendingRuns,
    ) -> None:
        super().__init__(draft, None, graphs, shape, pending)
        self._state_table, self._state_rows = graphs.page_tables["state"], states.draft_rows
        requests = (graphs.capacity.max_num_seqs,)
        self._keep, self._output_rows = (self._ops.zeros(requests, np.int32) for _ in range(2))

    def observe(self, plan: StepPlan) -> None:
        super().observe(plan)
        for index in (each.req_index for each in plan.new_requests):
            is_hit = self._done[index] > 0
            self._done[index] = self._state_rows[self._state_page(index)] if is_hit else 0
            self._state_rows[self._state_page(index)] = self._done[index]
        chunks = plan.chunks
        for index, start, length in zip(
            chunks.req_indices, chunks.starts, chunks.lengths, strict=True
        ):
            if length > 1:
                self._catch_up(index, self._valid_rows(index), start + length)

    def note_filled(self, kind: CacheKind, pages: Sequence[int]) -> None:
        super().note_filled(kind, pages)
        for page in pages if kind == "state" else ():
            self._state_rows[page] = 0

    def draft(self, chunks: Chunks, tree: Tree) -> None:
        """Run the new confirmed tokens, and then the chain so far at each level, keeping none."""
        req_indices, ends = chunks.req_indices, self._ends(chunks)
        starts = [self._done[index] for index in req_indices]
        confirmed = list(map(self._tokens, req_indices, starts, ends))
        self._run_level(tree, 0, req_indices, starts, confirmed)
        for index, end in zip(req_indices, ends, strict=True):
            self._advance(index, end)
        for level in range(1, tree.shape.steps):
            drafted = self._ops.read(tree.tokens)()[: len(ends), :level].tolist()
            self._run_level(tree, level, req_indices, ends, drafted)

    def _run_level(
        self,
        tree: Tree,
        level: int,
        req_indices: list[int],
        starts: list[int],
        rows: list[list[int]],
    ) -> None:
        """Draft after each request's `rows` of tokens. Shorter ones are filled up at their end."""
        size, width = len(tree.rows), max(map(len, rows))
        lengths = np.array([*map(len, rows)] + [width] * (size - len(rows)), np.int32)
        self._ops.write(self._keep[:size], lengths * (level == 0))
        self._ops.write(
            self._output_rows[:size], np.arange(size, dtype=np.int32) * width + lengths - 1
        )
        tokens = [token for row in rows for token in row + [0] * (width - len(row))]
        padded = self._graphs.pad(Chunks.uniform(req_indices, starts, tokens), size)
        self._graphs.replay(padded, partial(self._level, tree, level), (level, tree.shape))

    def _level(self, tree: Tree, level: int, inputs: Inputs) -> None:
        batch = replace(inputs.batch, output_rows=self._output_rows[: len(tree.rows)])
        with keeping_rows(self._ops, batch, self._keep):
            hidden, _ = self._draft(batch, None)
        self._grow(tree, level, hidden)

    def _valid_rows(self, req_index: int) -> int:
        valid = super()._valid_rows(req_index)
        return valid if valid == self._done[req_index] else 0  # a state cannot be cut back

    def _advance(self, req_index: int, done: int) -> None:
        super()._advance(req_index, done)
        self._state_rows[self._state_page(req_index)] = done

    def _state_page(self, req_index: int) -> int:
        return int(self._state_table.row(req_index)[0])

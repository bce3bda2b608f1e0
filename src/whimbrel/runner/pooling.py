"""Runs the steps of a model that embeds or scores, and so samples nothing."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from whimbrel.core.request import Pooling
from whimbrel.core.settings import Capacity
from whimbrel.core.step import NOT_FINITE, StepPlan, StepResult
from whimbrel.layers.scope import Scope
from whimbrel.models.pooling.base import PoolingModel
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.runner.inputs import Inputs
from whimbrel.runner.runner import Runner


class PoolingRunner(Runner):
    """Gives a vector for each prompt that a step finishes. Only rows that count are read back."""

    def __init__(self, model: PoolingModel, scope: Scope, capacity: Capacity) -> None:
        super().__init__(model, scope, capacity, vocab_size=1)
        self._states, self._pooler = model.states, model.pooler
        first, *others = model.pooler.modes
        self._only_row = None if others else {"cls": "first", "lasttoken": "last"}.get(first)
        self._types = scope.ops.zeros((capacity.largest_step,), np.int32)
        self._rows = scope.ops.zeros((capacity.max_num_seqs,), np.int32)

    def launch(self, plan: StepPlan, masks: Mapping[int, Array]) -> Callable[[], StepResult]:
        self.page_tables.apply(plan)
        chunks, options = plan.chunks, [request.pooling or Pooling() for request in plan.requests]
        starts = list(accumulate(chunks.lengths, initial=0))
        types = np.zeros(starts[-1], np.int32)
        for index, own in enumerate(options):
            if own.second_start is not None:
                types[starts[index] + own.second_start : starts[index + 1]] = 1
        self._ops.write(self._types[: len(types)], types)

        skipped, rows = [own.start for own in options], None
        if self._only_row:
            is_first = self._only_row == "first"
            picked = np.add(starts[:-1], skipped) if is_first else np.subtract(starts[1:], 1)
            self._ops.write(rows := self._rows[: len(picked)], picked.astype(np.int32))
            starts, skipped = list(range(len(chunks) + 1)), [0] * len(chunks)
        states = self._ops.read(self.graphs.run(chunks, partial(self._run_model, rows)))
        return lambda: self._pool(plan, states().astype(np.float32, copy=False), starts, skipped)

    def _run_model(self, rows: Tensor | None, inputs: Inputs) -> Tensor:
        batch = replace(inputs.batch, output_rows=rows, output_queries=None)
        return self._states(batch, self._types[: batch.tokens.shape[0]])

    def _pool(
        self, plan: StepPlan, states: Array, starts: list[int], skipped: list[int]
    ) -> StepResult:
        chunks, result = plan.chunks, StepResult([[] for _ in plan.requests])
        for index, request in enumerate(plan.requests):
            if chunks.starts[index] + chunks.lengths[index] == len(request.prompt):
                with np.errstate(all="ignore"):
                    vector = self._pooler(states[starts[index] : starts[index + 1]], skipped[index])
                if np.isfinite(vector).all():
                    result.pooled[index] = vector.tobytes()
                else:
                    result.tokens[index] = [NOT_FINITE]
        return result

"""Lets a cycle be queued before the host has read the step before it.

The host builds its batches as if that step gave one token, which it calls `PENDING`. The first ops
of each pass then move the rows to where that step really ended, and fill in what it gave.
"""

from dataclasses import replace

import numpy as np

from whimbrel.core.step import StepPlan
from whimbrel.models.drafts import Draft
from whimbrel.ops.speculation import Runs, Tree, TreeShape
from whimbrel.runner.inputs import Inputs
from whimbrel.runner.runner import Runner


class PendingRuns:
    """Keeps each request's last accepted run on the device, if the back end runs steps ahead."""

    def __init__(self, runner: Runner, shape: TreeShape) -> None:
        self._graphs, ops = runner.graphs, runner.graphs.ops
        requests = self._graphs.capacity.max_num_seqs + 1  # with the padding
        lens, tokens = (ops.zeros((requests, *row), np.int32) for row in ((), (shape.steps + 1,)))
        self._ops, self._runs = ops, Runs(lens, tokens, runner.sampling_states.state.last_tokens)

    def start(self, plan: StepPlan) -> None:
        """Get ready for the passes of a cycle."""
        graphs, lens = self._graphs, self._runs.lens
        if plan.slack:  # each pass fills position tables only as far as the host knows its rows
            end = max(plan.chunks.starts) + plan.slack + 1 + plan.tail
            graphs.tables.reach(end + graphs.capacity.rope_switch)
        elif self._ops.steps_ahead:
            self._ops.write(lens, np.zeros(lens.shape, np.int32))

    def follow(self, inputs: Inputs, latest: int = 0, last_id: int = Draft.last_id) -> Inputs:
        """Correct a pass in which each request's first `latest` rows hold its latest tokens."""
        ops, batch, req_indices = self._ops, inputs.batch, inputs.sample_indices
        if not ops.steps_ahead:
            return inputs
        ops.speculation.shift_rows(batch, req_indices, self._runs, self._graphs.capacity.page_size)
        if latest:
            tokens = ops.view(batch.tokens, (req_indices.shape[0], -1))[:, :latest]
            ops.speculation.fill_latest(tokens, req_indices, self._runs, last_id)
        return replace(inputs, batch=replace(batch, output_queries=None))  # which were not moved

    def keep(self, tree: Tree, inputs: Inputs) -> None:
        """Keep what the walk of a pass accepted, for the next cycle."""
        if self._ops.steps_ahead:
            self._ops.speculation.keep_runs(tree, inputs.sample_indices, self._runs)

"""Schedules and runs the steps of one model replica: token ids in, token ids out."""

import time
from collections import deque
from typing import NamedTuple

import numpy as np

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.adapters import AdapterWeights
from whimbrel.core.changes import Change, Status
from whimbrel.core.errors import StepFailed
from whimbrel.core.request import EngineOutput, Request, SchedulerStats
from whimbrel.core.settings import EngineSettings
from whimbrel.core.step import StepPlan, Wait
from whimbrel.distributed.ranks import Ranks
from whimbrel.engine.changes import Changes
from whimbrel.engine.constraints import Constraint, MaskLate, MaskSchedule
from whimbrel.engine.suppression import Suppression
from whimbrel.engine.transfers import Transfers
from whimbrel.loader.loading import load
from whimbrel.ops.backend import Backend
from whimbrel.ops.speculation import TreeShape
from whimbrel.ops.tensor import Array
from whimbrel.runner.warm_up import warm_up
from whimbrel.scheduler import Scheduler


class _Launched(NamedTuple):
    plan: StepPlan
    wait: Wait


class Engine:
    """Runs one replica's requests on one rank. One thread creates it, adds, cancels and steps."""

    def __init__(
        self, checkpoint: Checkpoint, settings: EngineSettings, ops: Backend, ranks: Ranks
    ) -> None:
        self.ops, self._is_alone = ops, ranks.world.place.size == 1
        loaded = load(checkpoint, settings, ops, ranks)
        self._runner, self._speculator, self.limits, scope, rounding, tiers = loaded
        self.capacity = self._runner.graphs.capacity
        self._suppression = Suppression(checkpoint, self.limits)
        self._runner.sampling_states.suppressed = self._suppression.tokens
        self._scheduler = Scheduler(
            self.capacity,
            checkpoint.end_tokens,
            prefix_cache=settings.prefix_cache,
            max_loras=settings.max_loras,
            fetches=tiers is not None,
        )
        self.transfers = tiers and Transfers(
            tiers, self._scheduler, self._runner, self._speculator, ranks
        )
        self.changes = Changes(scope, self._runner.graphs, rounding, self.transfers)
        self._in_flight: deque[_Launched] = deque()
        self._constraints: dict[int, Constraint] = {}
        self._cut_short: set[int] = set()  # requests whose last step ended on a late mask
        self.prefill_tokens = 0  # of the plan that the last `step` retired
        self._probe = ops.zeros((1,), np.int32)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do."""
        return self._scheduler.busy

    @property
    def status(self) -> Status:
        return self.changes.status

    def change(self, change: Change) -> Status:
        """Update the weights, sleep or wake up. The engine must not be busy."""
        return self.changes.run(change)

    def warm_up(self) -> None:
        """Have all kernels compiled, on a back end that compiles. No request may have run yet."""
        if self.ops.compiles_kernels:
            warm_up(self._runner, self._speculator, is_alone=self._is_alone)

    def load(self) -> SchedulerStats:
        return self._scheduler.load()

    def add(self, request: Request, constraint: Constraint | None = None, job: int = 0) -> None:
        """Queue a request, whose id must be new. Those of one `job` get one share of the engine."""
        self.limits.check_task(pools=request.pooling is not None)
        self.limits.check(request.prompt, request.params, request.encoder_input)
        if request.id in self._scheduler:
            raise ValueError(f"request id {request.id} is in use")
        if request.mask_schedule:
            constraint = MaskSchedule(request.mask_schedule, self.limits.vocab_size)
        constraint = self._suppression.constrain(request, constraint)
        if constraint is not None:
            self._constraints[request.id] = constraint
        self._scheduler.add(request, job, waits_for_host=constraint is not None)

    def share_adapter(self, digest: bytes, weights: AdapterWeights | None) -> None:
        """Take an adapter for requests to name. With None, drop one that no request uses."""
        self._runner.adapters.share(digest, weights)

    def cancel(self, request_id: int) -> None:
        """Drop a request, which gives no further output. An id that has ended is ignored."""
        self._scheduler.cancel(request_id)
        self._constraints.pop(request_id, None)

    def hold(self, request_id: int, is_held: bool) -> None:
        """Leave a constrained request out of steps while its mask is late, or let it back in."""
        self._scheduler.hold(request_id, is_held)

    def limit_prefill(self, tokens: int, others_decode: bool = False) -> None:
        """Set the most prompt tokens of a step in which other jobs, or other replicas, decode."""
        self._scheduler.limit_prefill(tokens, others_decode)

    def step(self) -> list[EngineOutput]:
        """Launch the next step, and return what the oldest one in flight produced.

        After `StepFailed`, the requests that it names are gone and the rest can go on.
        After any other error the engine must not be stepped again.
        """
        if self.transfers:
            self.transfers.before_plan()
        tree = self._choose_tree()
        # Some cycles need the host to have seen every token, so that nothing else is in flight.
        waits = bool(tree and self._speculator and (self._speculator.drains or self._constraints))
        tail = tree.tail if tree else 0
        plan = StepPlan() if waits and self._in_flight else self._scheduler.plan(tail)
        try:
            if plan.encodings and self._runner.images:
                self._runner.images.encode(plan.encodings)
            if plan.chunks:
                self._in_flight.append(_Launched(plan, self._launch(plan, tree, waits)))
            else:
                self._runner.graphs.run_idle()
            if len(self._in_flight) <= (self.ops.steps_ahead if plan.chunks and not waits else 0):
                self.prefill_tokens = 0
                return []
            plan, wait = self._in_flight.popleft()
            result = wait()
        except Exception as error:
            if not self._is_alone:  # the others may be inside a collective that this rank has left
                raise
            raise StepFailed(self._abandon(plan), error) from error
        outputs, self.prefill_tokens = self._scheduler.retire(plan, result), plan.prefill_tokens
        if self._constraints:
            self._accept(outputs)
        return outputs

    def save(self, closing: bool = False) -> bool:
        """Save some of the prefix cache to `cache_dir`, and return whether more is left.

        With `closing`, save all of it, that of open requests too, and wait until it is written.
        """
        return self.transfers.save(closing) if self.transfers else False

    def close(self) -> None:
        if self.transfers:
            self.transfers.close()
        self.ops.close()

    def _accept(self, outputs: list[EngineOutput]) -> None:
        """Give each constraint its newest token. `_advance` gave it the earlier ones."""
        for output in outputs:
            id = output.request_id
            if output.finish_reason:
                self._constraints.pop(id, None)
            elif id in self._constraints and id not in self._cut_short:
                self._constraints[id].accept(output.tokens[-1])
        self._cut_short.clear()

    def _abandon(self, plan: StepPlan) -> list[int]:
        """Give up a step that failed and any other in flight. Return the requests that are lost."""
        self.ops.read(self._probe)()  # raises if the device is lost, as after a fault in a kernel
        lost = set(self._scheduler.abandon(plan, [each.plan for each in self._in_flight]))
        if plan.tail:  # these may have taken in draft tokens, which cannot be undone
            lost |= {request.id for request in plan.requests} & self._constraints.keys()
        for request_id in lost:
            self.cancel(request_id)
        self._in_flight.clear()
        self._cut_short.clear()
        return sorted(lost)

    def _choose_tree(self) -> TreeShape | None:
        # Among several ranks, a constraint's masks come once a step, not for each draft token.
        if not self._speculator or (self._constraints and not self._is_alone):
            return None
        return self._speculator.choose(self.load().running)

    def _launch(self, plan: StepPlan, tree: TreeShape | None, waits: bool) -> Wait:
        started, speculator = time.perf_counter(), self._speculator
        ids = (request.id for request in plan.requests) if self._constraints else ()
        masks = {id: self._constraints[id].allowed() for id in ids if id in self._constraints}
        self._runner.adapters.assign(plan)
        if self.transfers:
            self.transfers.before_launch()
        if not speculator:
            return self._runner.launch(plan, masks)
        speculator.observe(plan)
        if tree and plan.tail and (wait := speculator.launch(plan, tree, masks, self._advance)):
            return wait
        if waits:
            speculator.note_miss()
        plan.tail = 0
        return speculator.timed(plan, self._runner.launch(plan, masks), started)

    def _advance(self, request_id: int, token: int) -> Array | None:
        self._constraints[request_id].accept(token)
        try:
            return self._constraints[request_id].allowed()
        except MaskLate:
            self._cut_short.add(request_id)
            return None

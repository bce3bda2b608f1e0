"""Continuous batching under a token budget."""

import math
import time
from collections.abc import Iterable
from itertools import repeat

from whimbrel.core.request import EngineOutput, Request, SchedulerStats
from whimbrel.core.settings import Capacity
from whimbrel.core.step import NOT_FINITE, PENDING, GroupPlan, StepPlan, StepResult
from whimbrel.scheduler.admission import Admission, Chunk
from whimbrel.scheduler.caches import Caches
from whimbrel.scheduler.fetches import Fetches
from whimbrel.scheduler.hashing import PromptHasher
from whimbrel.scheduler.sequence import Sequence
from whimbrel.scheduler.waiting import WaitingQueue

_NOT_FINITE_ERROR = (
    "the model's logits are NaN or infinite: its weights are damaged or, in float16, its values "
    "pass 65,504 and need --dtype bfloat16"
)
_MOST_STRIKES = 3


class Scheduler:
    """Plans steps for requests, which start in the order of a `WaitingQueue`.

    Plans are retired in order, and the next one may be made while one is in flight.
    """

    def __init__(
        self,
        capacity: Capacity,
        end_tokens: frozenset[int],
        *,
        prefix_cache: bool,
        max_loras: int = 1,
        fetches: bool = False,
    ) -> None:
        """With `fetches`, the caller must serve `self.fetches` between plans."""
        self._capacity, self._end_tokens = capacity, end_tokens
        self._caches = Caches(capacity, prefix_cache=prefix_cache)
        self.groups = self._caches.groups
        self._hash_prompt = PromptHasher(capacity.page_size)
        self._sequences: dict[int, Sequence] = {}  # until they end and their last step retires
        self._waiting = WaitingQueue()
        self._running: list[Sequence] = []  # oldest first
        self.fetches = Fetches(self._caches, capacity.page_size) if fetches else None
        self._admission = Admission(
            capacity, self._caches, self._waiting, self._running, max_loras, self.fetches
        )
        self._cycle: StepPlan | None = None  # the newest plan in flight, if it has a `tail`
        self._preemptions = self._verified = self._accepted = 0

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._sequences

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def load(self) -> SchedulerStats:
        """The current counts. Pages are those of the first cache group."""
        pool = self.groups[0].pool
        return SchedulerStats(
            running=len(self._running),
            waiting=self._waiting.length,
            pages_in_use=pool.in_use,
            pages_total=pool.total,
            preemptions=self._preemptions,
            verified=self._verified,
            accepted=self._accepted,
        )

    def add(self, request: Request, job: int = 0, *, waits_for_host: bool = False) -> None:
        """Queue a request. One that `waits_for_host` never has two decodes in flight."""
        params = request.params
        room = self._capacity.context - len(request.prompt)
        limit = len(request.prompt) + (room if params.max_tokens is None else params.max_tokens)
        stop_tokens = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_tokens |= self._end_tokens
        context, switch = self._capacity.context, self._capacity.rope_switch
        tokens = list(request.prompt)
        hashes = self._hash_prompt(request, long_rope=0 < switch < len(tokens))
        max_cached = min(switch, context) if len(tokens) <= switch else context
        sequence = Sequence(
            request, tokens, hashes, limit, stop_tokens, waits_for_host, max_cached, job
        )
        self._sequences[request.id] = sequence
        self._waiting.add(sequence)
        self._admission.is_stalled = False

    def hold(self, request_id: int, is_held: bool) -> None:
        """Leave a request that `waits_for_host` out of plans, or let it back in."""
        if sequence := self._sequences.get(request_id):
            sequence.is_held = is_held

    def limit_prefill(self, tokens: int, others_decode: bool = False) -> None:
        self._admission.prefill_limit, self._admission.others_decode = tokens, others_decode

    def cancel(self, request_id: int) -> None:
        sequence = self._sequences.get(request_id)
        if sequence is not None and sequence.status != "ended":
            self._end(sequence)
            self._admission.is_stalled = False

    def plan(self, tail: int = 0) -> StepPlan:
        """The next step. It is empty if nothing can run until a step in flight retires.

        If it only decodes, it gets room for `tail` draft tokens after each token, if there is room.
        Only another such plan can follow that while it is in flight, since its length is not known.
        """
        greedy = self._admission.over_share()
        if greedy and not self._preempt(greedy):
            return StepPlan()
        groups = {it.kind: GroupPlan(it.table_updates, it.page_copies) for it in self.groups}
        plan = StepPlan(groups=groups, budget=self._capacity.step_tokens)
        # Decodes go first, so that a long prompt never holds up a running stream.
        decodes, prefills = [], []
        for sequence in self._running:  # which only ever loses its last element here
            gap = sequence.gap
            if gap > 1:
                prefills.append(sequence)
            elif gap:
                if sequence.planned >= sequence.allocated and not self._grow(sequence, plan):
                    return StepPlan()
                if sequence.status == "running":
                    decodes.append(sequence)
        plan.budget -= len(decodes)
        plan.slack = self._cycle.tail if self._cycle else 0
        if plan.slack and (prefills or not self._follow_cycle(plan, decodes, tail)):
            return StepPlan()
        _add_chunks(plan, zip(decodes, repeat(1)))
        if plan.slack:  # no prefill can join decodes whose places are not known
            return plan
        if prefills or self._waiting.length:
            chunks = self._admission.plan_prefills(prefills, plan)
            is_stuck = prefills and not (decodes or chunks or plan.encodings)
            if is_stuck and self._preempt(self._running[-1]):
                return self.plan(tail)
            _add_chunks(plan, sorted(chunks, key=lambda chunk: chunk[1] > 1))
        if tail and plan.only_decodes:
            self._reserve_lookahead(plan, decodes, tail, room=tail)
        return plan

    def retire(self, plan: StepPlan, result: StepResult) -> list[EngineOutput]:
        """Take in the result of the oldest plan in flight, and return what requests gained."""
        chunks, logprobs, outputs = plan.chunks, result.logprobs, []
        sequences = [self._sequences[request.id] for request in plan.requests]
        if plan is self._cycle:
            self._cycle = None
        if plan.tail:
            pairs = zip(sequences, result.tokens, strict=True)
            lens = [len(run) for sequence, run in pairs if sequence.status != "ended"]
            self._verified += len(lens)
            self._accepted += sum(lens)
        for index, scores in result.scores.items():
            known = sequences[index].scores  # after preemption, some are scored for a second time
            known += scores[len(known) - chunks.starts[index] :]
            if not all(math.isfinite(score.logprob) for score in scores):
                result.tokens[index] = [NOT_FINITE]
        rows = zip(sequences, chunks.lengths, chunks.samples, result.tokens, strict=True)
        for index, (sequence, length, sampled, new) in enumerate(rows):
            sequence.steps -= 1
            sequence.pending -= sampled
            if sequence.status == "ended":
                self._forget_if_retired(sequence)
            elif output := self._confirm(sequence, length, new):
                if index in logprobs:
                    output.logprobs = logprobs[index][: len(output.tokens)]
                if index in result.pooled:
                    output.pooled = result.pooled[index]
                outputs.append(output)
        return outputs

    def abandon(self, failed: StepPlan, in_flight: Iterable[StepPlan] = ()) -> list[int]:
        """Retire a plan that failed, and all others in flight. Return the requests to blame.

        The suspects are its prefills or, if it has none, its decodes. A lone suspect is cancelled.
        Everything else goes back to the queue, to be computed again one prefill at a time.
        """
        ids = [it.id for it in failed.requests] + [it.request_id for it in failed.encodings]
        own = [self._sequences[id] for id in dict.fromkeys(ids) if id in self._sequences]
        self._cycle = None
        if self._caches.images:
            self._caches.images.abandon(failed)
        suspects = [each for each in own if each.computed < len(each.tokens) - 1] or own
        for sequence in suspects:
            sequence.strikes += _MOST_STRIKES if len(suspects) == 1 else 1
        blamed = [each.request.id for each in suspects if each.strikes >= _MOST_STRIKES]
        for request_id in blamed:
            self.cancel(request_id)
        touched = {request.id for plan in (failed, *in_flight) for request in plan.requests}
        for request_id in sorted(touched, reverse=True):
            sequence = self._sequences[request_id]
            sequence.steps = sequence.pending = 0
            if sequence.status == "ended":
                self._forget_if_retired(sequence)
            else:
                self._requeue(sequence)
        self._admission.single_prefills = 0 if len(suspects) == 1 else len(touched)
        return blamed

    def _follow_cycle(self, plan: StepPlan, decodes: list[Sequence], tail: int) -> bool:
        """Make room for `decodes` wherever the cycle in flight may leave them, if they can run."""
        if not tail or (self._waiting.length and not self._admission.is_stalled):
            return False
        # A draft runs as many of the latest tokens as that cycle can give.
        if not all(each.pending and each.planned > plan.slack for each in decodes):
            return False
        return self._reserve_lookahead(plan, decodes, tail, room=plan.slack + 1 + tail)

    def _reserve_lookahead(
        self, plan: StepPlan, decodes: list[Sequence], tail: int, room: int
    ) -> bool:
        """Set the plan's `tail`, if its `decodes` get `room` for more tokens than are planned."""
        is_near_limit = any(each.planned + room > each.max_cached for each in decodes)
        if is_near_limit or not 0 < len(decodes) * tail <= plan.budget:
            return False
        plan.tail = tail
        if all(self._caches.look_ahead(each, each.planned + room, plan) for each in decodes):
            self._cycle = plan
        else:
            plan.tail = 0
        return plan.tail > 0

    def _grow(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Allocate a decode's next page, preempting the youngest sequences (even it) as needed.

        Returns False if that has to wait for a step in flight.
        """
        while sequence.status == "running":
            if self._caches.can_allocate(sequence, sequence.planned + 1):
                self._caches.allocate(sequence, sequence.planned + 1, plan)
                break
            if not self._preempt(self._running[-1]):
                return False
        return True

    def _confirm(self, sequence: Sequence, length: int, new: list[int]) -> EngineOutput | None:
        """Record that `length` more tokens ran and gave `new`. A prefill reports when done."""
        request, tokens = sequence.request, sequence.tokens
        sequence.computed += length
        if len(new) > 1:
            new = _keep_accepted(sequence, new)
        if NOT_FINITE in new:
            self._end(sequence)
            return EngineOutput(request.id, [], 0, finish_reason="error", error=_NOT_FINITE_ERROR)
        if sequence.computed >= sequence.next_commit:
            self._caches.commit(sequence)
        if sequence.computed < len(tokens):
            return None

        output = EngineOutput(request.id, new, sequence.cached_tokens or 0)
        if len(tokens) == len(request.prompt):
            output.prompt_logprobs = sequence.scores or ()
            output.prefill_seconds = time.perf_counter() - sequence.admitted_time
        if new:
            tokens.append(new[-1])
        if new and new[-1] in sequence.stop_tokens:
            output.finish_reason = "stop"
        elif len(tokens) >= sequence.limit:
            output.finish_reason = "length"
        if output.finish_reason:
            self._end(sequence)
        elif len(tokens) > sequence.max_cached:
            self._switch_rope(sequence)
        return output

    def _switch_rope(self, sequence: Sequence) -> None:
        """Have a sequence computed again, since its keys have LongRoPE's short frequencies."""
        self._requeue(sequence)
        sequence.max_cached = self._capacity.context
        sequence.hashes = self._hash_prompt(sequence.request, long_rope=True)
        sequence.hashes.extend(sequence.tokens, sequence.computed)

    def _preempt(self, victim: Sequence) -> bool:
        """Send a running sequence back to the queue, unless a step is in flight.

        Its full pages stay in the prefix cache, so it resumes cheaply if they last.
        """
        if any(sequence.steps for sequence in self._sequences.values()):
            return False
        self._requeue(victim)
        self._preemptions += 1
        self._admission.favor_oldest()
        return True

    def _requeue(self, sequence: Sequence) -> None:
        """Free a running sequence that has no step in flight, and put it first in the queue."""
        self._running.remove(sequence)
        self._admission.release(sequence)
        sequence.status = "waiting"
        self._waiting.requeue(sequence)

    def _end(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)
        if sequence.status == "waiting":
            del self._sequences[sequence.request.id]
            if self.fetches:
                self.fetches.cancel(sequence)
        else:
            self._running.remove(sequence)
            self._forget_if_retired(sequence)
        sequence.status = "ended"

    def _forget_if_retired(self, sequence: Sequence) -> None:
        if not sequence.steps:
            del self._sequences[sequence.request.id]
            self._admission.release(sequence)


def _add_chunks(plan: StepPlan, new: Iterable[Chunk]) -> None:
    """Append chunks, whose room is allocated, to the plan's columns, and count them as planned."""
    chunks = plan.chunks
    for sequence, count in new:
        start, tokens = sequence.planned, sequence.tokens
        end = start + count
        samples = end == len(tokens) + sequence.pending < sequence.limit
        if start < len(sequence.request.prompt) - 1 and sequence.is_scoring:
            chunks.targets[len(chunks)] = sequence.request.prompt[start + 1 : end + 1]
        plan.requests.append(sequence.request)
        chunks.req_indices.append(sequence.req_index)
        chunks.starts.append(start)
        chunks.lengths.append(count)
        chunks.samples.append(samples)
        chunks.tokens += tokens[start:end] or (PENDING,)
        sequence.planned = end
        sequence.pending += samples
        sequence.steps += 1


def _keep_accepted(sequence: Sequence, run: list[int]) -> list[int]:
    """Cut an accepted run where plain decoding would end. All but its last token are cached."""
    stops = (i + 1 for i, token in enumerate(run) if token in sequence.stop_tokens)
    kept = run[: min(next(stops, len(run)), sequence.limit - len(sequence.tokens))]
    sequence.tokens += kept[:-1]
    sequence.computed += len(kept) - 1
    sequence.planned += len(kept) - 1
    return kept

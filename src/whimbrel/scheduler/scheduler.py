"""Continuous batching under a token budget."""

import math
from collections import deque

from whimbrel.core.request import EngineOutput, FinishReason, Request, SchedulerStats
from whimbrel.core.settings import Capacity
from whimbrel.core.step import (
    NOT_FINITE,
    PENDING,
    Chunk,
    ChunkResult,
    NewRequest,
    StepPlan,
    StepResult,
)
from whimbrel.scheduler.hashing import PromptHasher
from whimbrel.scheduler.pages import PagePool
from whimbrel.scheduler.sequence import Sequence

_NOT_FINITE_ERROR = (
    "the model's logits are NaN or infinite: its weights are damaged or, in float16, its values "
    "pass 65,504 and need --dtype bfloat16"
)


class Scheduler:
    """First come, first served. Plans are retired in order, and one may be made before that."""

    def __init__(
        self, capacity: Capacity, end_tokens: frozenset[int], *, prefix_cache: bool
    ) -> None:
        self._capacity = capacity
        self._end_tokens = end_tokens
        self._hash_prompt = PromptHasher(capacity.page_size)
        self._pool = PagePool(capacity, share_prefixes=prefix_cache)
        self._free_indices = list(reversed(range(capacity.max_num_seqs)))
        self._sequences: dict[int, Sequence] = {}  # until they end and their last step retires
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._preemptions = self._verified = self._accepted = 0

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._sequences

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def load(self) -> SchedulerStats:
        pool = self._pool
        return SchedulerStats(
            running=len(self._running),
            waiting=len(self._waiting),
            pages_in_use=pool.total - pool.available,
            pages_total=pool.total,
            preemptions=self._preemptions,
            verified=self._verified,
            accepted=self._accepted,
        )

    def add(self, request: Request, *, waits_for_host: bool = False) -> None:
        params = request.params
        room = self._capacity.context - len(request.prompt)
        limit = len(request.prompt) + (room if params.max_tokens is None else params.max_tokens)
        stop_tokens = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_tokens |= self._end_tokens
        tokens, hashes = list(request.prompt), self._hash_prompt(request)
        sequence = Sequence(request, tokens, hashes, limit, stop_tokens, waits_for_host)
        self._sequences[request.id] = sequence
        self._waiting.append(sequence)

    def cancel(self, request_id: int) -> None:
        sequence = self._sequences.get(request_id)
        if sequence is not None and not sequence.ended:
            self._end(sequence)

    def plan(self) -> StepPlan:
        """The next step. It is empty if nothing can run until a step in flight retires."""
        plan = StepPlan()
        if not self._make_room():
            return plan
        budget = self._capacity.step_tokens
        # Decodes go first, so that a long prompt never holds up a running stream.
        for sequence in sorted(self._running, key=lambda sequence: sequence.gap > 1):
            budget -= self._schedule(plan, sequence, budget)
        if self._waiting:
            self._take_in(plan, budget)
        plan.chunks.sort(key=lambda chunk: len(chunk.tokens) > 1)
        return plan

    def reserve_lookahead(self, plan: StepPlan, tail: int) -> None:
        """Give the newest plan room for `tail` guesses after each token, if that harms nobody.

        Such a plan must be retired before the next is made, since its length is not known.
        """
        sequences = [self._sequences[chunk.request.id] for chunk in plan.chunks]
        needs = [self._pool.shortfall(each, each.planned + tail) for each in sequences]
        if (
            plan.only_decodes
            and len(sequences) * (1 + tail) <= self._capacity.step_tokens
            and sum(needs) <= self._pool.available
            and all(each.planned + tail <= self._capacity.context for each in sequences)
        ):
            plan.tail = tail
            for sequence, needed in zip(sequences, needs, strict=True):
                self._pool.extend(sequence, needed)
                self._pool.open_window(sequence, sequence.planned + tail)

    def retire(self, plan: StepPlan, results: StepResult) -> list[EngineOutput]:
        if plan.tail:
            self._verified += len(results)
            self._accepted += sum(len(result.tokens) for result in results)
        updates = (self._confirm(*pair) for pair in zip(plan.chunks, results, strict=True))
        return [update for update in updates if update is not None]

    def abandon(self, plan: StepPlan) -> None:
        """Retire a plan that failed to run, and cancel its requests."""
        for chunk in plan.chunks:
            self.cancel(chunk.request.id)
        self.retire(plan, [ChunkResult() for _ in plan.chunks])

    def _make_room(self) -> bool:
        """Give every running request the page for its next token, at the cost of the youngest."""
        for sequence in self._running:  # which only ever loses its last element here
            needed = self._pool.shortfall(sequence, sequence.planned + sequence.gap)
            while needed > self._pool.available and sequence.pages:
                if any(other.steps for other in self._sequences.values()):
                    return False
                self._preempt(self._running.pop())
            if sequence.pages:
                self._pool.extend(sequence, needed)
        return True

    def _take_in(self, plan: StepPlan, budget: int) -> None:
        """Admit waiting requests. One whose prefix is being computed lets others pass meanwhile."""
        pool, waiting, passed = self._pool, self._waiting, 0
        while (
            budget
            and self._free_indices
            and passed < min(len(waiting), self._capacity.max_num_seqs)
        ):
            sequence = waiting[passed]
            cached = pool.claim_prefix(sequence)
            if pool.is_about_to_hit(sequence, self._running):
                pool.release(sequence)
                passed += 1
                continue
            if not self._admit(sequence, cached):
                return
            del waiting[passed]
            answer = sequence.tokens[len(sequence.request.prompt) :]
            plan.new_requests.append(NewRequest(sequence.request, sequence.req_index, answer))
            budget -= self._schedule(plan, sequence, budget)
            if len(plan.new_requests) == self._capacity.step_new_requests:
                return

    def _admit(self, sequence: Sequence, cached: int) -> bool:
        pool = self._pool
        needed = pool.shortfall(sequence, len(sequence.tokens))
        # With a spare page for everyone, a preempted request cannot return until another ends.
        spare = len(self._running) + 1 if self._running else 0
        if needed + spare > pool.available:
            pool.release(sequence)
            return False
        pool.extend(sequence, needed)
        sequence.planned = sequence.computed = cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        sequence.req_index = self._free_indices.pop()
        self._running.append(sequence)
        return True

    def _schedule(self, plan: StepPlan, sequence: Sequence, budget: int) -> int:
        """Add as much of `sequence` to `plan` as `budget` allows, and return what that spent."""
        start, count = sequence.planned, min(sequence.gap, budget)
        if not count:
            return 0
        end, request = start + count, sequence.request
        tokens = sequence.tokens[start:end] or [PENDING]
        samples = end == sequence.known < sequence.limit
        targets = request.prompt[start + 1 : end + 1] if sequence.is_scoring else []
        self._pool.open_window(sequence, end)
        chunk = Chunk(
            request=request,
            req_index=sequence.req_index,
            start=start,
            tokens=tokens,
            pages=sequence.pages,
            samples=samples,
            targets=targets,
            recent=sequence.recent,
            history=sequence.tokens,
        )
        plan.chunks.append(chunk)
        sequence.planned = end
        sequence.pending += samples
        sequence.steps += 1
        return count

    def _confirm(self, chunk: Chunk, result: ChunkResult) -> EngineOutput | None:
        sequence = self._sequences[chunk.request.id]
        sequence.steps -= 1
        sequence.pending -= chunk.samples
        if sequence.ended:
            self._forget_if_retired(sequence)
            return None
        sequence.computed = chunk.start + len(chunk.tokens)
        if len(result.tokens) > 1:
            _keep_accepted(sequence, result)
        if not _is_finite(result):
            self._end(sequence)
            return EngineOutput(
                chunk.request.id, [], 0, finish_reason="error", error=_NOT_FINITE_ERROR
            )
        self._pool.publish(sequence)
        # After preemption, some rows are scored for the second time.
        sequence.scores += result.scores[len(sequence.scores) - chunk.start :]
        if sequence.computed < len(sequence.tokens):
            return None

        update = EngineOutput(
            chunk.request.id, result.tokens, sequence.cached_tokens or 0, result.logprobs
        )
        if len(sequence.tokens) == len(chunk.request.prompt):
            update.prompt_logprobs = sequence.scores
        sequence.tokens += result.tokens[-1:]
        update.finish_reason = _finish_reason(sequence, result.tokens)
        if update.finish_reason:
            self._end(sequence)
        return update

    def _preempt(self, sequence: Sequence) -> None:
        """Its full pages stay in the prefix cache, so it resumes cheaply if they last."""
        self._vacate(sequence)
        self._waiting.appendleft(sequence)
        self._preemptions += 1

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        (self._running if sequence.pages else self._waiting).remove(sequence)
        self._forget_if_retired(sequence)

    def _forget_if_retired(self, sequence: Sequence) -> None:
        if not sequence.steps:
            del self._sequences[sequence.request.id]
            if sequence.pages:
                self._vacate(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        self._pool.release(sequence)
        self._free_indices.append(sequence.req_index)


def _keep_accepted(sequence: Sequence, result: ChunkResult) -> None:
    """Cut the accepted run where plain decoding would end. All but its last token are cached."""
    stops = (i + 1 for i, token in enumerate(result.tokens) if token in sequence.stop_tokens)
    count = min(next(stops, len(result.tokens)), sequence.limit - len(sequence.tokens))
    del result.tokens[count:], result.logprobs[count:]
    sequence.tokens += result.tokens[:-1]
    sequence.planned = sequence.computed = len(sequence.tokens)


def _is_finite(result: ChunkResult) -> bool:
    if NOT_FINITE in result.tokens:
        return False
    return not result.scores or all(math.isfinite(score.logprob) for score in result.scores)


def _finish_reason(sequence: Sequence, new: list[int]) -> FinishReason | None:
    if not sequence.stop_tokens.isdisjoint(new):
        return "stop"
    return "length" if len(sequence.tokens) >= sequence.limit else None

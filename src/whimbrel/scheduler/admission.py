"""Chooses the prompt tokens of a step: which requests start, and how far each prefill gets."""

import time
from operator import attrgetter

from whimbrel.core.settings import Capacity
from whimbrel.core.step import NewRequest, StepPlan
from whimbrel.scheduler.caches import Caches
from whimbrel.scheduler.fetches import Fetches
from whimbrel.scheduler.sequence import Sequence
from whimbrel.scheduler.waiting import WaitingQueue

Chunk = tuple[Sequence, int]  # with the number of its tokens that run


class Admission:
    """Moves sequences from the scheduler's `waiting` to its `running`, and owns request indices."""

    def __init__(
        self,
        capacity: Capacity,
        caches: Caches,
        waiting: WaitingQueue,
        running: list[Sequence],
        max_loras: int,
        fetches: Fetches | None,
    ) -> None:
        self._capacity, self._caches, self._max_loras = capacity, caches, max_loras
        self._waiting, self._running, self._fetches = waiting, running, fetches
        self._free_indices = list(reversed(range(capacity.max_num_seqs)))
        self.prefill_limit = capacity.step_tokens  # tokens in a step, while other jobs decode
        self.others_decode = False  # in other replicas, which wait for this one's steps
        self.single_prefills = 0  # steps that take only one prefill, to find a failure's cause
        self._lacks_room = False  # for the next waiting sequence
        self.is_stalled = False  # whether none can start until a request comes or goes
        self._short_first = False  # true in every other step beside a long prefill

    def over_share(self) -> Sequence | None:
        """The running sequence that should make room for the next waiting one, if any."""
        return self._waiting.over_share(self._running) if self._lacks_room else None

    def favor_oldest(self) -> None:
        """Give the next step to the oldest prefill, which must progress after a preemption."""
        self._short_first = True

    def release(self, sequence: Sequence) -> None:
        """Take back the request index and the pages of a sequence with no step in flight."""
        self._caches.free(sequence)
        self._free_indices.append(sequence.req_index)
        self._lacks_room = self.is_stalled = False

    def plan_prefills(self, prefills: list[Sequence], plan: StepPlan) -> list[Chunk]:
        """Spend what is left of the budget on running prefills, and then on waiting requests.

        Beside a prefill of many steps, every other step goes to the shortest first.
        """
        is_shared, left, chunks = self._waiting.is_shared, plan.budget, []
        if self.others_decode or (is_shared and len(prefills) < len(self._running)):
            plan.budget = min(left, self.prefill_limit)
        offered = plan.budget
        self._lacks_room = self.is_stalled = not self._free_indices
        is_long = is_shared and any(each.gap > offered for each in prefills)
        self._short_first = is_long and not self._short_first
        if self._short_first:
            prefills.sort(key=attrgetter("gap"))
            chunks += self._admit_waiting(plan, longest=prefills[0].gap // 2)
        expected = len(chunks) + len(prefills)
        for sequence in prefills:
            if count := self._caches.chunk_length(sequence, plan):
                chunks.append(self._take_chunk(sequence, count, plan))
        if len(chunks) == expected and self._waiting.length and self._free_indices:
            chunks += self._admit_waiting(plan, longest=self._capacity.context)
        plan.prefill_tokens = offered - plan.budget
        plan.budget = left - plan.prefill_tokens
        return chunks

    def _admit_waiting(self, plan: StepPlan, longest: int) -> list[Chunk]:
        """Admit requests in order. One that is too long, or is about to hit, lets others pass."""
        waiting, size, chunks = self._waiting, self._capacity.page_size, []
        prefills = [each for each in self._running if each.computed < len(each.hashes.pages) * size]
        passed: list[Sequence] = []
        while plan.budget > 0 and self._free_indices and waiting.length:
            passed.append(sequence := waiting.pop())
            if not self._has_adapter_slot(sequence):
                break  # or a steady flow of other requests could keep it waiting for ever
            sequence.planned = sequence.computed = self._caches.longest_hit(sequence)
            if not 0 < sequence.gap <= longest or self._is_about_to_hit(sequence, prefills):
                if len(passed) < self._capacity.max_num_seqs:
                    continue
                break
            verdicts = [group.can_admit(sequence) for group in self._caches.groups]
            if not all(verdicts) or not (count := self._caches.chunk_length(sequence, plan)):
                self._lacks_room = plan.budget > 0  # or else its image is being encoded
                # Decoding frees pages of all groups but the first, and fetches go on meanwhile.
                may_change = len(passed) > 1 or (self._fetches and self._fetches.current)
                self.is_stalled = not (verdicts[0] or may_change)
                break
            self._start(passed.pop(), plan)
            chunks.append(self._take_chunk(sequence, count, plan))
            prefills.append(sequence)
        for sequence in reversed(passed):
            waiting.put_back(sequence)
        return chunks

    def _take_chunk(self, sequence: Sequence, count: int, plan: StepPlan) -> Chunk:
        self._caches.allocate(sequence, sequence.planned + count, plan)
        plan.budget -= count
        if self.single_prefills:
            self.single_prefills, plan.budget = self.single_prefills - 1, 0
        return sequence, count

    def _has_adapter_slot(self, sequence: Sequence) -> bool:
        if not (own := sequence.request.adapter_digest):
            return True
        running = {each.request.adapter_digest for each in self._running}
        return len(running - {None, own}) < self._max_loras

    def _is_about_to_hit(self, sequence: Sequence, prefills: list[Sequence]) -> bool:
        """Whether a page that one of `prefills` computes, or a fetch, would lengthen its hit."""
        size, own = self._capacity.page_size, sequence.hashes.pages
        wanted = range(sequence.planned // size, sequence.reusable // size)
        for other in prefills if self._caches.prefix_cache else ():
            index = other.computed // size
            if index in wanted and other.hashes.pages[index : index + 1] == [own[index]]:
                return True
        return self._fetches is not None and self._fetches.delays(sequence)

    def _start(self, sequence: Sequence, plan: StepPlan) -> None:
        sequence.status, sequence.req_index = "running", self._free_indices.pop()
        sequence.next_commit, sequence.fetchable = 0, None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.planned, sequence.most_cached)
            sequence.admitted_time = time.perf_counter()
        self._running.append(sequence)
        self._waiting.start(sequence)
        tokens, switch = sequence.tokens, self._capacity.rope_switch
        offset = switch if len(tokens) > switch else 0
        plan.new_requests.append(NewRequest(sequence.request, sequence.req_index, tokens, offset))

"""The cache group of recurrent layers, whose state sums up all tokens so far."""

from collections import deque
from dataclasses import dataclass, field

from whimbrel.core.cache import GroupCapacity
from whimbrel.core.settings import Capacity
from whimbrel.core.step import StepPlan, TableUpdate
from whimbrel.scheduler.groups.base import CacheGroup
from whimbrel.scheduler.pages import PagePool
from whimbrel.scheduler.sequence import Sequence


@dataclass(slots=True)
class _State:
    """One running sequence's state, and its snapshots."""

    page: int
    stops: list[int]  # the positions of its prompt's snapshots, ascending
    # Snapshots of a position that a step in flight has yet to confirm: position and page.
    unconfirmed: deque[tuple[int, int]] = field(default_factory=deque)
    latest: list[bytes] = field(default_factory=list)  # the hashes of its answer's last two


class StateGroup(CacheGroup):
    """Gives each sequence one page, which its steps update in place, and caches snapshots of it.

    A state cannot be cut back, so a hit must end at a snapshot. A snapshot is taken at a page
    border, and goes by the hash of the page before it. A prefill stops for one before its last
    token, before each of the request's `borders`, and where it leaves a prefix that `attention` has
    cached. An answer may end anywhere, so it takes one at every border, and keeps the last two: a
    stop string can cut it back past the last.

    Draft tokens need no room, as the device leaves the state as the accepted ones made it. It ends
    a run of them at a border. While a run that may get there is in flight, the state after it is
    copied in any case, and the copy is dropped if the run turns out shorter.
    """

    def __init__(
        self, capacity: Capacity, size: GroupCapacity, prefix_cache: bool, attention: CacheGroup
    ) -> None:
        self.kind, self.table_updates, self.page_copies = size.kind, [], []
        self.pool = PagePool(size.pages, prefix_cache=prefix_cache)
        self._page_size, self._attention = capacity.page_size, attention
        self._states: dict[Sequence, _State] = {}

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        end = limit - limit % self._page_size
        while end and self._hash_before(sequence, end) not in self.pool.cached:
            end -= self._page_size
        return end

    def first_needed(self, position: int) -> int:
        return max(position // self._page_size - 1, 0)

    def can_admit(self, sequence: Sequence) -> bool:
        self.pool.touch(self._snapshots(sequence, [sequence.planned]))
        return self.pool.available > 0

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        state = self._states.get(sequence)
        for stop in state.stops if state else self._stops(sequence):
            if sequence.planned < stop < end and not self._snapshots(sequence, [stop]):
                return stop
        return end

    def allocate(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        if sequence not in self._states:
            self._start(sequence)
        elif plan.tail:
            # If the run's first token is at a border, `allocated` is already the one after.
            if 1 < sequence.allocated - sequence.computed <= min(1 + plan.slack, self._page_size):
                self._take_snapshot(sequence, sequence.allocated, is_certain=False)
                sequence.next_commit = 0
        elif sequence.planned > sequence.computed:  # `commit` will come too late
            self._take_snapshot(sequence, sequence.planned)

    def commit(self, sequence: Sequence) -> None:
        state, position = self._states[sequence], sequence.computed
        if state.unconfirmed and state.unconfirmed[0][0] > position:
            self.pool.release([state.unconfirmed.popleft()[1]])
        if position == sequence.planned and not state.unconfirmed:
            self._take_snapshot(sequence, position)
        if state.unconfirmed and state.unconfirmed[0][0] == position:
            page, hash = state.unconfirmed.popleft()[1], self._hash_before(sequence, position)
            is_own = self.pool.publish(page, hash) == page
            self.pool.release([self.pool.cached[hash]])
            if is_own and position not in state.stops:
                if len(state.latest) > 1:  # since this snapshot was not certain
                    self.pool.discard(state.latest.pop(0))
                for older in state.latest:
                    self.pool.demote(older)
                state.latest.append(hash)
                if self.pool.outbox:  # the next ones replace it, so only `free` offers it
                    self.pool.outbox.released.pop(page)

    def free(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence)
        self.pool.release([*(page for _, page in state.unconfirmed), state.page])
        passed = (stop for stop in reversed(state.stops) if stop <= sequence.computed)
        self.pool.offer([*state.latest, *(self._hash_before(sequence, stop) for stop in passed)])

    def _start(self, sequence: Sequence) -> None:
        """Take a page for the state, and fill it from the snapshot that was hit, if any."""
        stops, hit = self._stops(sequence), self._snapshots(sequence, [sequence.planned])
        self.pool.touch(self._snapshots(sequence, stops)[::-1] + hit)
        # If nothing else is available this evicts the hit, and so finds the state in place.
        page = self._take()
        self._states[sequence] = _State(page, stops)
        self.table_updates.append(TableUpdate(sequence.req_index, 0, [page]))
        self.page_copies += [(snapshot, page) for snapshot in hit if snapshot != page]

    def _take_snapshot(self, sequence: Sequence, position: int, is_certain: bool = True) -> None:
        """Copy the state before the next step, if its `position` is a place for a snapshot."""
        state = self._states[sequence]
        if position % self._page_size or not self.pool.prefix_cache:
            return
        if position in state.stops:
            if self._snapshots(sequence, [position]):
                return
        elif position < len(sequence.request.prompt):
            return
        elif len(state.latest) > 1 and is_certain:
            self.pool.discard(state.latest.pop(0))
        # Or long answers would push out their own prompts, and the system prompt with them.
        self.pool.touch(self._snapshots(sequence, state.stops)[::-1])
        if self.pool.available:
            page = self._take()
            state.unconfirmed.append((position, page))
            self.page_copies.append((state.page, page))

    def _take(self) -> int:
        page = self.pool.take()
        # A snapshot is published before its copy is made, and until then there is nothing to save.
        if self.pool.outbox and any(page == target for _, target in self.page_copies):
            self.pool.outbox.doomed.pop(page, None)
        return page

    def _stops(self, sequence: Sequence) -> list[int]:
        """The positions at which a waiting sequence's prefill should have a snapshot."""
        if not self.pool.prefix_cache:
            return []
        last = min(len(sequence.request.prompt), len(sequence.tokens) - 1)
        wanted = last, self._attention.longest_hit(sequence, last), *sequence.request.borders
        return sorted({position - position % self._page_size for position in wanted} - {0})

    def _snapshots(self, sequence: Sequence, positions: list[int]) -> list[int]:
        """The pages of the cached snapshots at any of these positions."""
        hashes = (self._hash_before(sequence, position) for position in positions if position)
        return [self.pool.cached[hash] for hash in hashes if hash in self.pool.cached]

    def _hash_before(self, sequence: Sequence, position: int) -> bytes:
        return sequence.hashes.pages[position // self._page_size - 1]

"""The cache group of recurrent layers, whose state sums up all tokens so far."""

from collections import deque

from whimbrel.core.cache import GroupCapacity
from whimbrel.core.settings import Capacity
from whimbrel.core.step import StepPlan, TableUpdate
from whimbrel.scheduler.groups.base import CacheGroup
from whimbrel.scheduler.pages import PagePool
from whimbrel.scheduler.sequence import Sequence


class StateGroup(CacheGroup):
    """Gives each sequence one page, which its steps update in place, and caches snapshots of it.

    A state cannot be cut back, so a hit must end at a snapshot. One is taken at a prefill's last
    page border, and one where it leaves a prefix that `attention` has cached. A snapshot goes by
    the hash of the page that it follows. Draft tokens need no room: the device must leave the
    state as the accepted ones made it.
    """

    def __init__(
        self, capacity: Capacity, size: GroupCapacity, prefix_cache: bool, attention: CacheGroup
    ) -> None:
        self.kind, self.table_updates = size.kind, []
        self.pool = PagePool(size.pages, prefix_cache=prefix_cache)
        self._page_size, self._attention = capacity.page_size, attention
        self._states: dict[Sequence, int] = {}
        self._snapshots: dict[Sequence, deque[tuple[int, int]]] = {}  # in flight: position, page

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        end = limit - limit % self._page_size
        while end and self._hash_before(sequence, end) not in self.pool.cached:
            end -= self._page_size
        return end

    def can_admit(self, sequence: Sequence) -> bool:
        self.pool.touch(self._hit(sequence))
        return self.pool.available > 0

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        return min([end, *self._snapshot_positions(sequence)])

    def allocate(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        own = plan.groups[self.kind]
        if sequence not in self._states:
            hit = self._hit(sequence)
            # If nothing else is available this evicts the hit, and so finds the state in place.
            state = self._states[sequence] = self.pool.take()
            self._snapshots[sequence] = deque()
            self.table_updates.append(TableUpdate(sequence.req_index, 0, [state]))
            own.copies_before += [(snapshot, state) for snapshot in hit]
        if end in self._snapshot_positions(sequence) and self.pool.available:
            snapshot = self.pool.take()
            self._snapshots[sequence].append((end, snapshot))
            own.copies_after.append((self._states[sequence], snapshot))

    def commit(self, sequence: Sequence) -> None:
        snapshots = self._snapshots[sequence]
        while snapshots and snapshots[0][0] <= sequence.computed:
            end, page = snapshots.popleft()
            self.pool.release([self.pool.publish(page, self._hash_before(sequence, end))])

    def free(self, sequence: Sequence) -> None:
        self.pool.release(page for _, page in self._snapshots.pop(sequence))
        self.pool.release([self._states.pop(sequence)])

    def _hit(self, sequence: Sequence) -> list[int]:
        """The snapshot that a waiting sequence would start from, if any."""
        start = sequence.planned
        return [self.pool.cached[self._hash_before(sequence, start)]] if start else []

    def _snapshot_positions(self, sequence: Sequence) -> list[int]:
        """The positions after `sequence.planned` at which a snapshot is wanted."""
        if not self.pool.prefix_cache:
            return []
        last = (len(sequence.tokens) - 1) // self._page_size * self._page_size
        return [
            position
            for position in (self._attention.longest_hit(sequence, last), last)
            if position > sequence.planned
            and self._hash_before(sequence, position) not in self.pool.cached
        ]

    def _hash_before(self, sequence: Sequence, position: int) -> bytes:
        return sequence.hashes.pages[position // self._page_size - 1]

"""The cache groups that keep an entry for each token: all of them, or a sliding window."""

from bisect import bisect_left
from dataclasses import dataclass

from whimbrel.core.cache import RESERVED_PAGE, GroupCapacity
from whimbrel.core.settings import Capacity
from whimbrel.core.step import StepPlan, TableUpdate
from whimbrel.scheduler.groups.base import CacheGroup
from whimbrel.scheduler.pages import PagePool
from whimbrel.scheduler.sequence import Sequence


@dataclass(slots=True)
class _PageTable:
    pages: list[int]
    first: int  # the entries before this are not held, and name the reserved page
    published: int  # the entries before this are in the prefix cache


class _TokenGroup(CacheGroup):
    """Gives each sequence a page table, whose full pages it shares through their hashes."""

    def __init__(self, capacity: Capacity, size: GroupCapacity, prefix_cache: bool) -> None:
        self.kind, self.table_updates, self.page_copies = size.kind, [], []
        self.pool = PagePool(size.pages, prefix_cache=prefix_cache)
        self._capacity, self._page_size = capacity, capacity.page_size
        self._window = size.length or capacity.context + 1
        self._tables: dict[Sequence, _PageTable] = {}

    def allocate(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        if table := self._tables.get(sequence):
            changed = len(table.pages)
        else:
            changed, first, hit = 0, self.first_needed(sequence.planned), self._hit(sequence)
            self.pool.hold(hit)
            table = _PageTable([RESERVED_PAGE] * first + hit, first, first + len(hit))
            self._tables[sequence] = table
        for _ in range(len(table.pages), self._capacity.pages_for(self._reserved(sequence, end))):
            table.pages.append(self.pool.reserve())
        written = slice(sequence.planned // self._page_size, self._capacity.pages_for(end))
        self.pool.overwrite(table.pages[written])
        if pages := table.pages[changed:]:
            self.table_updates.append(TableUpdate(sequence.req_index, changed, pages))

    def commit(self, sequence: Sequence) -> None:
        table, full = self._tables[sequence], sequence.computed // self._page_size
        for index in range(table.published, full):
            page = self.pool.publish(table.pages[index], sequence.hashes.pages[index])
            if page != table.pages[index]:
                table.pages[index] = page
                self.table_updates.append(TableUpdate(sequence.req_index, index, [page]))
        table.published = full

    def first_needed(self, position: int) -> int:
        """The index of the first page that the token at `position` attends to."""
        return max(position - self._window + 1, 0) // self._page_size

    def _reserved(self, sequence: Sequence, end: int) -> int:
        """The tokens to make room for, when those up to `end` are about to run."""
        return end

    def _hit(self, sequence: Sequence) -> list[int]:
        """The cached pages that a waiting sequence would start on."""
        start = sequence.planned
        hashes = sequence.hashes.pages[self.first_needed(start) : start // self._page_size]
        return list(map(self.pool.cached.__getitem__, hashes))

    def _new_pages(self, sequence: Sequence, end: int) -> int:
        table = self._tables.get(sequence)
        present = len(table.pages) if table else sequence.planned // self._page_size
        return self._capacity.pages_for(end) - present


class FullGroup(_TokenGroup):
    """Keeps every token. It reserves a whole prompt at once, so a prefill never runs out."""

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        # Prefixes are evicted from their end, so the parent of a cached page is cached too.
        hashes, cached = sequence.hashes.pages, self.pool.cached
        most = min(limit // self._page_size, len(hashes))
        return self._page_size * bisect_left(hashes, True, hi=most, key=lambda h: h not in cached)

    def can_admit(self, sequence: Sequence) -> bool:
        unheld = self.pool.evictable_among(self._hit(sequence))
        self.pool.touch(unheld[::-1])
        # With a spare page for everyone, a preempted request cannot return until another ends.
        spare = len(self._tables) + 1 if self._tables else 0
        needed = len(unheld) + self._new_pages(sequence, len(sequence.tokens))
        return needed + spare <= self.pool.available

    def can_allocate(self, sequence: Sequence, end: int) -> bool:
        return self._new_pages(sequence, end) <= self.pool.available

    def free(self, sequence: Sequence) -> None:
        self.pool.release(reversed(self._tables.pop(sequence).pages))

    def _reserved(self, sequence: Sequence, end: int) -> int:
        return max(end, len(sequence.tokens))


class WindowGroup(_TokenGroup):
    """Keeps a sliding window. It takes pages a chunk at a time, and releases those behind it."""

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        count = index = limit // self._page_size
        while (index := index - 1) >= self.first_needed(count * self._page_size):
            if sequence.hashes.pages[index] not in self.pool.cached:
                count = index
        return count * self._page_size

    def can_admit(self, sequence: Sequence) -> bool:
        self.pool.touch(self._hit(sequence))
        return True

    def can_allocate(self, sequence: Sequence, end: int) -> bool:
        unheld = [] if sequence in self._tables else self.pool.evictable_among(self._hit(sequence))
        return len(unheld) + self._new_pages(sequence, end) <= self.pool.available

    def commit(self, sequence: Sequence) -> None:
        super().commit(sequence)
        table, first = self._tables[sequence], self.first_needed(sequence.computed)
        if behind := table.pages[table.first : first]:
            self.pool.release(behind)
            table.pages[table.first : first] = reserved = [RESERVED_PAGE] * len(behind)
            self.table_updates.append(TableUpdate(sequence.req_index, table.first, reserved))
            table.first = first

    def free(self, sequence: Sequence) -> None:
        table = self._tables.pop(sequence)
        self.pool.release(table.pages[table.first :])

"""Brings a waiting sequence's prefix into the prefix cache from elsewhere, such as a disk."""

from collections import deque
from collections.abc import Container
from typing import NamedTuple

from whimbrel.core.cache import Key
from whimbrel.scheduler.caches import Caches
from whimbrel.scheduler.sequence import Sequence

_UNANSWERED = -1
_SPEEDUP = 20  # about how many pages are fetched in the time that one is computed


class Lookup(NamedTuple):
    """Asks which of the pages that would lengthen a sequence's hit can be had."""

    sequence: Sequence
    keys: list[Key]


class Fetch(NamedTuple):
    """Pages that are to be filled, in order."""

    sequence: Sequence
    keys: list[Key]
    pages: list[int]  # one for each key
    cached: list[list[int]]  # by group: the rest of the hit, which is held meanwhile


class Fetches:
    """Has a sequence wait, while others pass it, until its pages have been looked up and filled.

    Whoever moves the pages takes from `lookups` and calls `answer`, and fills `current` and calls
    `finish`. The sequence then finds an ordinary hit. One fetch runs at a time, so that sequences
    with the same prefix share it.
    """

    def __init__(self, caches: Caches, page_size: int) -> None:
        self._caches, self._groups, self._page_size = caches, caches.groups, page_size
        self.lookups: deque[Lookup] = deque()
        self.current: Fetch | None = None

    def delays(self, sequence: Sequence) -> bool:
        """Whether a sequence that is next to start should wait for a longer hit."""
        if sequence.fetchable is None:
            self._look_up(sequence)
        hit = sequence.fetchable or 0
        if hit <= sequence.planned:
            return hit == _UNANSWERED
        if self.current:  # if that is far longer, computing is quicker than waiting for a turn
            gain = (hit - sequence.planned) // self._page_size
            return len(self.current.keys) <= _SPEEDUP * gain
        return self._start(sequence, hit)

    def answer(self, lookup: Lookup, found: Container[Key]) -> None:
        """Note the longest hit that every group could serve with the pages that were found."""
        sequence, size, images = lookup.sequence, self._page_size, self._caches.images
        sequence.fetchable = 0
        lacking = [-1] * len(self._groups)  # the index of each group's last such page so far
        for index, hash in enumerate(sequence.hashes.pages[: sequence.reusable // size]):
            end, is_hit = (index + 1) * size, True
            for number, group in enumerate(self._groups):
                if hash not in group.pool.cached and (number, hash) not in found:
                    lacking[number] = index
                is_hit &= lacking[number] < group.first_needed(end)
            if is_hit and (not images or images.longest_hit(sequence, end) == end):
                sequence.fetchable = end

    def finish(self, filled: int) -> None:
        """End the current fetch, and publish its first pages, which were `filled`."""
        assert self.current
        (sequence, keys, pages, held), self.current = self.current, None
        for at, ((number, hash), page) in enumerate(zip(keys, pages, strict=True)):
            pool = self._groups[number].pool
            held[number].append(pool.publish(page, hash) if at < filled else page)
        for group, own in zip(self._groups, held, strict=True):
            group.pool.release(reversed(own))
        if filled < len(pages):
            sequence.fetchable = 0

    def cancel(self, sequence: Sequence) -> None:
        if self.current and self.current.sequence is sequence:
            self.finish(0)

    def _look_up(self, sequence: Sequence) -> None:
        hashes = sequence.hashes.pages[: sequence.reusable // self._page_size]
        keys = [
            (number, hash)
            for number, group in enumerate(self._groups)
            for hash in hashes[group.first_needed(sequence.planned) :]
            if hash not in group.pool.cached
        ]
        sequence.fetchable = _UNANSWERED if keys else 0
        if keys:
            self.lookups.append(Lookup(sequence, keys))

    def _start(self, sequence: Sequence, hit: int) -> bool:
        """Take the pages for a fetch, unless there is no room for it and for the rest."""
        if not all(group.can_admit(sequence) for group in self._groups):
            return False
        fetch = Fetch(sequence, [], [], [])
        for number, group in enumerate(self._groups):
            pool = group.pool
            hashes = sequence.hashes.pages[group.first_needed(hit) : hit // self._page_size]
            cached = [pool.cached[hash] for hash in hashes if hash in pool.cached]
            if len(hashes) - len(cached) + len(pool.evictable_among(cached)) > pool.available:
                return False
            fetch.cached.append(cached)
            fetch.keys.extend((number, hash) for hash in hashes if hash not in pool.cached)
        if not fetch.keys:
            return False
        for group, cached in zip(self._groups, fetch.cached, strict=True):
            group.pool.hold(cached)
        fetch.pages.extend(self._groups[number].pool.reserve() for number, _ in fetch.keys)
        self.current = fetch
        return True

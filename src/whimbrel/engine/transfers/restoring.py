"""Answers the scheduler's lookups, and fills the pages of its fetches."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import compress
from time import perf_counter
from typing import Any, NamedTuple

from whimbrel.core.errors import describe
from whimbrel.core.progress import note_progress
from whimbrel.distributed.ranks import Group
from whimbrel.engine.transfers.link import Link
from whimbrel.engine.transfers.saving import Saver
from whimbrel.engine.transfers.sources import Found, Read, Source
from whimbrel.ops.tensor import Array
from whimbrel.scheduler.fetches import Fetch, Fetches, Lookup

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5  # with a disk that does not answer, after which the prompt is computed
_STEP_SECONDS = 0.01  # for filling pages, between two steps
_AHEAD_BYTES, _AHEAD_PAGES = 2**27, range(2, 257)  # that are being read at once


class _Asked(NamedTuple):
    lookup: Lookup
    names: list[bytes]
    found: Future[Found]
    since: float


@dataclass
class _Filling:
    fetch: Fetch
    unread: Iterator[Read]
    since: float  # when it began to wait for its next page
    reads: deque[Read] = field(default_factory=deque)  # of the pages after these:
    filled: int = 0
    has_failed: bool = False

    @property
    def is_over(self) -> bool:
        return self.has_failed or self.filled == len(self.fetch.pages)


class Restorer:
    """Each rank reads its own share of a page. The scheduler hears only what all ranks have."""

    def __init__(
        self,
        link: Link,
        source: Source,
        saver: Saver,
        fetches: Fetches,
        replica: Group,
        on_filled: Callable[[int, Sequence[int]], None],
    ) -> None:
        self._link, self._source, self._saver, self._fetches = link, source, saver, fetches
        self._replica, self._on_filled = replica, on_filled
        self._asked: list[_Asked] = []
        self._filling: _Filling | None = None
        self._overdue: Future[Any] | None = None  # while it runs, the disk counts as hung

    def ask(self) -> None:
        """Pass the scheduler's new lookups on to the source."""
        while self._fetches.lookups:
            lookup = self._fetches.lookups.popleft()
            names = [self._link.name(*key) for key in lookup.keys]
            found = self._source.find(lookup, names)
            self._asked.append(_Asked(lookup, names, found, perf_counter()))

    def advance(self, may_wait: bool) -> None:
        """Take in what the source has delivered. Only with `may_wait` is it given a moment."""
        self.ask()
        if self._asked or self._fetches.current:
            note_progress()  # or a long wait for pages would look like a hung engine
        until = perf_counter() + _STEP_SECONDS
        if self._asked:
            wait([self._asked[-1].found], _STEP_SECONDS * may_wait)
            self._answer()
        if not (fetch := self._fetches.current):
            self._filling = None
            return
        if not (self._filling and self._filling.fetch is fetch):
            self._filling = _Filling(fetch, self._source.read(fetch.keys), perf_counter())
        filling = self._filling
        while not filling.is_over and self._fill(filling, may_wait) and perf_counter() < until:
            pass
        all_over, filled = self._least([filling.is_over, filling.filled])
        if all_over:
            self._fetches.finish(filled)
            self._filling = None

    def forget(self) -> None:
        """Drop what was asked of the source, for sequences that have all ended."""
        self._asked.clear()
        self._filling = self._overdue = None

    def _answer(self) -> None:
        asked = self._asked
        ready = self._least([it.found.done() or self._is_late(it.since) for it in asked])
        self._asked = [it for it, is_ready in zip(asked, ready, strict=True) if not is_ready]
        for lookup, names, future, _ in compress(asked, ready):
            if not (is_done := future.done()):
                self._give_up(future)
            found = future.result() if is_done else Found(set())
            everywhere = self._least([name in found.names for name in names])
            self._fetches.answer(lookup, set(compress(lookup.keys, everywhere)))
            if found.cached_tokens is not None:
                lookup.sequence.most_cached = max(found.cached_tokens, lookup.sequence.planned)

    def _fill(self, filling: _Filling, may_wait: bool) -> bool:
        """Write the next pages of one group that have been read, and return whether any were."""
        keys, reads, data = filling.fetch.keys, filling.reads, list[Array]()
        self._read_ahead(filling)
        wait([reads[0]], _STEP_SECONDS * may_wait)
        group = keys[filling.filled][0]
        while reads and reads[0].done() and keys[filling.filled + len(data)][0] == group:
            if (page := reads.popleft().result()) is None:
                filling.has_failed = True
                break
            data.append(page)
        if not data:
            if not filling.has_failed and self._is_late(filling.since):
                self._give_up(reads[0])
                filling.has_failed = True
            return False
        pages = filling.fetch.pages[filling.filled :][: len(data)]
        filling.filled += len(data)
        filling.since = perf_counter()
        if not filling.has_failed:
            self._read_ahead(filling)
        try:
            self._write(group, pages, data)
        except (MemoryError, RuntimeError) as error:  # a lost device fails the next step too
            logger.warning("saved pages could not be restored: %s", describe(error))
            filling.filled, filling.has_failed = filling.filled - len(data), True
        return True

    def _read_ahead(self, filling: _Filling) -> None:
        link, reads, first = self._link, filling.reads, filling.filled + len(filling.reads)
        for group, _ in filling.fetch.keys[first : filling.filled + _AHEAD_PAGES[-1]]:
            size = link.device.sizes[group]
            if len(reads) in _AHEAD_PAGES and len(reads) * size >= _AHEAD_BYTES:
                break
            reads.append(next(filling.unread))

    def _write(self, group: int, pages: list[int], data: list[Array]) -> None:
        # A copy that is still queued may read these pages, or be what they are said to hold.
        self._saver.save_doomed()
        self._link.make_copies()
        self._link.groups[group].pool.overwrite(pages)
        self._saver.save_doomed()
        self._link.device.write(group, pages, data)
        self._on_filled(group, pages)

    @property
    def _is_hung(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def _is_late(self, since: float) -> bool:
        is_overdue = self._source.may_hang and perf_counter() - since > _PATIENCE_SECONDS
        return is_overdue or self._is_hung

    def _give_up(self, work: Future[Any]) -> None:
        if not self._is_hung:
            self._overdue = work
            logger.warning("the saved cache gave nothing in %d s: not waiting", _PATIENCE_SECONDS)

    def _least(self, numbers: Sequence[int]) -> list[int]:
        return [min(column) for column in zip(*self._replica.exchange(numbers), strict=True)]

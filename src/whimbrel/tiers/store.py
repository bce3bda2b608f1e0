"""Host memory and a disk as one store of pages, none of whose methods waits for the disk."""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple, TypeVar

from whimbrel.ops.tensor import Array
from whimbrel.tiers.disk import Disk, size_on_disk
from whimbrel.tiers.threads import Threads

T = TypeVar("T")
Cost = Future[float]
"""The processor seconds that a write took, once it is done."""

_READERS = 2
_MOST_KNOWN = 2**18  # names; to forget them only costs writing some pages again


class Page(NamedTuple):
    """A page's bytes, which may still be on their way from the device."""

    size: int
    wait: Callable[[], Array]  # gives uint8 [size]


class PageStore:
    """Keeps pages by name. One thread calls its methods, and its own threads use the disk."""

    def __init__(self, disk: Disk | None = None, host_limit: int = 0) -> None:
        self.disk, self._host_limit, self._host_bytes = disk, host_limit, 0
        self._host: OrderedDict[bytes, Page] = OrderedDict()  # least recently used first
        self._unwritten: dict[bytes, Page] = {}
        self._known: set[bytes] = set()  # the pages that this process wrote, or read whole
        self._queued_bytes = self._written_bytes = 0  # each is changed by one thread
        self._last_write: Future[Any] = _done(None)
        if disk:
            self._finder, self._writer = Threads("finder"), Threads("writer")
            self._readers = Threads("reader", _READERS)
            self._last_write = self._writer.submit(disk.recover)

    @property
    def backlog(self) -> int:
        """The bytes that wait to be written."""
        return self._queued_bytes - self._written_bytes

    def find(self, names: Sequence[bytes]) -> Future[set[bytes]]:
        """Those of `names` that are probably here. Earlier ones will be kept for longer."""
        found = {name for name in reversed(names) if self._in_memory(name)}
        if disk := self.disk:
            return self._finder.submit(lambda: found | disk.find(names))
        return _done(found)

    def read(self, name: bytes, size: int) -> Future[Array | None]:
        """A page as uint8 `[size]`, or `None` if it is gone or damaged."""
        if page := self._in_memory(name):
            return _done(page.wait())
        if self.disk:
            return self._readers.submit(partial(self._read, self.disk, name, size))
        return _done(None)

    def host_wants(self, name: bytes) -> bool:
        """Whether `keep` is worth calling. A page that is there already counts as just used."""
        if name in self._host:
            self._host.move_to_end(name)
            return False
        return self._host_limit > 0

    def disk_wants(self, name: bytes) -> bool:
        """Whether `write` is worth calling."""
        return bool(self.disk) and name not in self._unwritten and name not in self._known

    def keep(self, name: bytes, page: Page) -> None:
        """Put a page in host memory, in place of the oldest."""
        self._host[name] = page
        self._host_bytes += page.size
        while self._host_bytes > self._host_limit:
            self._host_bytes -= self._host.popitem(last=False)[1].size

    def write(self, name: bytes, page: Page) -> Cost:
        """Queue a page for the disk. It can be found and read at once."""
        assert self.disk
        self._unwritten[name] = page
        self._queued_bytes += size_on_disk(page.size)
        return self._submit(partial(self._write, self.disk, name, page))

    def touch(self, names: Sequence[bytes]) -> Cost:
        """Mark pages on the disk as just used, the last of them most recently."""
        if not (names and self.disk):
            return _done(0.0)
        return self._submit(partial(self._touch, self.disk, names))

    def flush(self, seconds: float) -> bool:
        """Wait at most so long for all writes, and return whether they are done."""
        return bool(wait([self._last_write], seconds).done)

    def close(self) -> None:
        self._host.clear()
        if self.disk:
            self._writer.submit(self.disk.close)
            for threads in self._finder, self._readers, self._writer:
                threads.stop()

    def _submit(self, work: Callable[[], None]) -> Cost:
        def timed() -> float:
            started = time.thread_time()
            work()
            return time.thread_time() - started

        self._last_write = self._writer.submit(timed)
        return self._last_write

    def _in_memory(self, name: bytes) -> Page | None:
        if name in self._host:
            self._host.move_to_end(name)
        return self._host.get(name) or self._unwritten.get(name)

    def _read(self, disk: Disk, name: bytes, size: int) -> Array | None:
        if (data := disk.read(name, size)) is None:
            self._known.clear()  # since what befell this page may have befallen others
        else:
            self._note(name)
        return data

    def _write(self, disk: Disk, name: bytes, page: Page) -> None:
        try:
            if disk.write(name, page.wait(), self._known.discard):
                self._note(name)
        finally:
            del self._unwritten[name]
            self._written_bytes += size_on_disk(page.size)

    def _touch(self, disk: Disk, names: Sequence[bytes]) -> None:
        self._known.difference_update(set(names) - disk.touch(names))  # which others evicted

    def _note(self, name: bytes) -> None:
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        self._known.add(name)


def _done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future

"""A pool of reference-counted pages, which also serves as the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from whimbrel.core.cache import RESERVED_PAGE
from whimbrel.scheduler.outbox import Outbox


class PagePool:
    """Every page is free, held by requests, or cached under a hash until its room is needed."""

    def __init__(self, pages: int, *, prefix_cache: bool) -> None:
        """`pages` includes the reserved page. Without `prefix_cache`, nothing is ever published."""
        self.total, self.prefix_cache = pages - 1, prefix_cache
        self.cached: dict[bytes, int] = {}  # the published pages, held or not, by hash
        self._hashes: dict[int, bytes] = {}  # the inverse
        self._holders: Counter[int] = Counter()
        # A stack: pages that were touched are used again first, and the others cost no memory.
        self._free = list(range(self.total, RESERVED_PAGE, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently released first
        self.outbox: Outbox | None = None  # if cached pages are saved elsewhere

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def evictable_among(self, pages: list[int]) -> list[int]:
        """Those of `pages` that nobody holds, and that therefore count as available."""
        return list(filter(self._evictable.__contains__, pages)) if self._evictable else []

    def take(self) -> int:
        """Hold a page to write in. If none is free, evict the least recently used."""
        page = self.reserve()
        self.overwrite([page])
        return page

    def reserve(self) -> int:
        """The same, for a page that nothing writes before `overwrite` has named it."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self.cached[hash := self._hashes.pop(page)]
            if self.outbox:
                self.outbox.note_evicted(page, hash)
        self._holders[page] = 1
        return page

    def overwrite(self, pages: list[int]) -> None:
        """Say that these held pages are about to be written."""
        if self.outbox:
            self.outbox.note_overwritten(pages)

    def hold(self, pages: list[int]) -> None:
        """Add a reference to each of these cached pages."""
        self._holders.update(pages)
        for page in self.evictable_among(pages):
            del self._evictable[page]

    def release(self, pages: Iterable[int]) -> None:
        """Drop a reference to each page. Cached pages are later evicted in this order."""
        holders = self._holders
        for page in pages:
            if left := holders[page] - 1:
                holders[page] = left
                continue
            holders.pop(page)
            if page in self._hashes:
                self._evictable[page] = None
                if self.outbox:
                    self.outbox.note_released(page, self._hashes[page])
            else:
                self._free.append(page)

    def touch(self, pages: list[int]) -> None:
        """Mark cached pages as just used."""
        for page in self.evictable_among(pages):
            self._evictable.move_to_end(page)

    def demote(self, hash: bytes) -> None:
        """Make the page cached under `hash`, if there is one, the next to be evicted."""
        if (page := self.cached.get(hash, RESERVED_PAGE)) in self._evictable:
            self._evictable.move_to_end(page, last=False)

    def discard(self, hash: bytes) -> None:
        """Evict the page cached under `hash`, if there is one and nobody holds it."""
        if (page := self.cached.get(hash, RESERVED_PAGE)) in self._evictable:
            del self._evictable[page], self._hashes[page], self.cached[hash]
            self._free.append(page)

    def offer(self, hashes: Iterable[bytes]) -> None:
        """Have the pages that are cached under any of these hashes saved, as if just released."""
        if self.outbox:
            for hash in filter(self.cached.__contains__, hashes):
                self.outbox.note_released(self.cached[hash], hash)

    def offer_held(self) -> None:
        self.offer(hash for hash, page in reversed(self.cached.items()) if page in self._holders)

    def clear(self) -> None:
        """Evict every page that nobody holds, and save none."""
        for hash in list(self.cached):
            self.discard(hash)
        if self.outbox:
            self.outbox.clear()

    def publish(self, page: int, hash: bytes) -> int:
        """Cache a held page under `hash`, and return the page that the caller holds from now on.

        If another request computed the same page first, the caller gets that one in exchange.
        A step in flight may still read the duplicate. But steps run in order, so it has finished
        before a later one can write there.
        """
        if not self.prefix_cache:
            return page
        first = self.cached.setdefault(hash, page)
        if first == page:
            self._hashes[page] = hash
        else:
            self.hold([first])
            self.release([page])
        return first

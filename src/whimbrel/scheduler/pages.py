"""The page pool: every page is free, private to one request, or shared through the radix tree."""

from collections.abc import Iterable

from whimbrel.core.cache import RESERVED_PAGE
from whimbrel.core.settings import Capacity
from whimbrel.scheduler.radix import RadixTree
from whimbrel.scheduler.recent import RecentPool
from whimbrel.scheduler.sequence import Sequence, page_table


class PagePool:
    def __init__(self, capacity: Capacity, *, share_prefixes: bool) -> None:
        self.total = capacity.pages - 1
        self._page_size = capacity.page_size
        self._share_prefixes = share_prefixes
        # A stack: pages that were touched are used again first, and the others cost no memory.
        self._free = list(range(self.total, RESERVED_PAGE, -1))
        self._tree = RadixTree()
        self.recent = RecentPool(capacity) if capacity.window else None

    @property
    def available(self) -> int:
        return len(self._free) + self._tree.evictable

    def shortfall(self, sequence: Sequence, tokens: int) -> int:
        """The pages that `sequence` still needs to hold `tokens` tokens."""
        return max(0, -(-tokens // self._page_size) - len(sequence.pages))

    def extend(self, sequence: Sequence, count: int) -> None:
        for _ in range(count):
            sequence.pages.append(self._free.pop() if self._free else self._tree.evict())

    def open_window(self, sequence: Sequence, tokens: int) -> None:
        """Windowed caches get their pages only as a step is about to write up to `tokens`."""
        if self.recent:
            self.recent.extend(sequence, tokens)

    def claim_prefix(self, sequence: Sequence) -> int:
        """Start `sequence` on the longest cached prefix, and return its length in tokens."""
        for index in range(sequence.reusable // self._page_size):
            if not self._tree.follow(sequence.path, sequence.hashes.pages[index]):
                break
        if self.recent:
            self._tree.release(sequence.path, keep=self.recent.resident(sequence.path))
            self.recent.claim(sequence)
        sequence.pages = page_table(node.page for node in sequence.path)
        return len(sequence.pages) * self._page_size

    def is_about_to_hit(self, sequence: Sequence, others: Iterable[Sequence]) -> bool:
        """Whether one of `others` is already computing the next page that `sequence` needs."""
        index = len(sequence.path)
        if not self._share_prefixes or index >= sequence.reusable // self._page_size:
            return False
        key = sequence.hashes.pages[index]
        return any(
            len(other.path) == index
            and other.path[-1:] == sequence.path[-1:]
            and other.hashes.pages[index : index + 1] == [key]
            for other in others
        )

    def publish(self, sequence: Sequence) -> None:
        """Share the full pages that `sequence` has computed, and move its window on."""
        full = sequence.computed // self._page_size if self._share_prefixes else 0
        for index in range(len(sequence.path), full):
            sequence.hashes.extend(sequence.tokens, sequence.computed)
            key, page = sequence.hashes.pages[index], sequence.pages[index]
            if self._tree.follow(sequence.path, key):
                # Computed twice. A step in flight may still read our copy, but steps run in
                # order, so it is done before a later one can write there.
                sequence.pages[index] = sequence.path[-1].page
                self._free.append(page)
            else:
                self._tree.grow(sequence.path, key, page)
            if self.recent:
                self.recent.share(sequence, index)
        if self.recent:
            self.recent.slide(sequence)

    def release(self, sequence: Sequence) -> None:
        self._free.extend(reversed(sequence.pages[len(sequence.path) :]))
        self._tree.release(sequence.path)
        sequence.pages = page_table()
        if self.recent:
            self.recent.release(sequence)

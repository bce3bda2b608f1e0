"""Says which of a pool's pages are worth copying off the device, and by when."""

from collections import OrderedDict
from collections.abc import Iterable


class Outbox:
    """Maps pages to the hashes of what they hold. Whoever saves pages empties the public two."""

    def __init__(self) -> None:
        # Pages that a request has used, in the order of eviction. They may be copied at leisure.
        self.released: OrderedDict[int, bytes] = OrderedDict()
        # Evicted pages that the next step or page copy overwrites.
        self.doomed: dict[int, bytes] = {}
        # Evicted pages that nothing writes yet, since a prompt reserves all of its own at once.
        self._evicted: dict[int, bytes] = {}

    def note_released(self, page: int, hash: bytes) -> None:
        self.released[page] = hash
        self.released.move_to_end(page)

    def note_evicted(self, page: int, hash: bytes) -> None:
        self._evicted[page] = hash

    def note_overwritten(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.released.pop(page, None)
            if hash := self._evicted.pop(page, None):
                self.doomed[page] = hash

    def clear(self) -> None:
        for pages in self.released, self.doomed, self._evicted:
            pages.clear()

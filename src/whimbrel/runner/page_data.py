"""The cache groups' pages as plain bytes, to take off the device and to put back."""

from collections.abc import Callable, Sequence

from whimbrel.core.settings import Capacity
from whimbrel.layers.scope import Cache
from whimbrel.ops.backend import Backend
from whimbrel.ops.tensor import Array


class PageData:
    """Reads and writes pages by their group's index. A page is its parts in all `caches`, joined.

    Copies run in order with the steps, so a page that is being read may be given away at once.
    """

    def __init__(self, ops: Backend, caches: Sequence[Cache], capacity: Capacity) -> None:
        self._ops = ops
        self._groups = [
            [ops.page_bytes(it.storage, group.pages) for it in caches if it.spec.kind == group.kind]
            for group in capacity.groups
        ]
        self.sizes = [sum(cache.shape[1] for cache in group) for group in self._groups]  # bytes

    def read(self, group: int, pages: Sequence[int]) -> list[Callable[[], Array]]:
        """Start copying pages to the host. Each function waits for its uint8 `[size]`."""
        return self._ops.read_pages(self._groups[group], pages)

    def write(self, group: int, pages: Sequence[int], data: Sequence[Array]) -> None:
        self._ops.write_pages(self._groups[group], pages, data)

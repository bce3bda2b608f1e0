"""Where the pages that lengthen a prompt's hit come from."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from whimbrel.core.cache import Key
from whimbrel.engine.transfers.link import Link
from whimbrel.ops.tensor import Array
from whimbrel.scheduler.fetches import Lookup

Read = Future[Array | None]
"""A page as uint8 `[size]`, or `None` if it is gone or damaged."""


class Found(NamedTuple):
    names: set[bytes]
    cached_tokens: int | None = None  # if the pages were computed for the prompt: its hit there


class Source(Protocol):
    """Its methods wait for nothing."""

    may_hang: bool  # whether its futures need a time limit

    def find(self, lookup: Lookup, names: list[bytes]) -> Future[Found]:
        """Those of a lookup's pages that can probably be read. `names` are those of its keys."""

    def read(self, keys: list[Key]) -> Iterator[Read]:
        """Each `next` starts to read one more of the pages."""


class StoreSource:
    """Host memory and the disk."""

    may_hang = True

    def __init__(self, link: Link) -> None:
        self._link = link

    def find(self, lookup: Lookup, names: list[bytes]) -> Future[Found]:
        found = Future[Found]()
        stored = self._link.store.find(names)
        stored.add_done_callback(lambda _: found.set_result(Found(stored.result())))
        return found

    def read(self, keys: list[Key]) -> Iterator[Read]:
        link = self._link
        return (link.store.read(link.name(*key), link.device.sizes[key[0]]) for key in keys)

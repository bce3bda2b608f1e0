"""Sends each request to the replica where it will wait least."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from whimbrel.core.request import EngineOutput, Request
from whimbrel.core.settings import Capacity

_STREAM = 128  # the prompt tokens that one running request is counted as
_SLACK = 4  # requests that a replica may have beyond one and a half times the fewest


@dataclass
class _Placed:
    replica: int
    tokens: list[int]
    salt: str | None
    unread: int  # of its prompt, until its first token comes


class Router:
    """It does not ask the replicas what they have cached, but remembers what it sent them."""

    def __init__(self, replicas: int, capacity: Capacity, *, prefix_cache: bool) -> None:
        self._page_size = capacity.page_size
        self._room = capacity.pages if prefix_cache and replicas > 1 else 0
        self._cached: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(replicas)]
        self._max_num_seqs = capacity.max_num_seqs
        self._requests, self._unread = [0] * replicas, [0] * replicas
        self._placed: dict[int, _Placed] = {}

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._placed

    def place(self, request: Request) -> int:
        pages = list(self._pages(request.prompt, request.cache_salt))
        hits = [len(list(takewhile(cached.__contains__, pages))) for cached in self._cached]
        unread = [len(request.prompt) - hit * self._page_size for hit in hits]
        fewest = min(self._requests)
        most = min(fewest * 3 // 2 + _SLACK, max(self._max_num_seqs - 1, fewest))
        replica = min(
            (at for at, count in enumerate(self._requests) if count <= most),
            key=lambda at: _STREAM * self._requests[at] + self._unread[at] + unread[at],
        )
        placed = _Placed(replica, list(request.prompt), request.cache_salt, unread[replica])
        self._placed[request.id] = placed
        self._requests[replica] += 1
        self._unread[replica] += placed.unread
        self._remember(replica, pages)
        return replica

    def note(self, update: EngineOutput) -> None:
        placed = self._placed[update.request_id]
        placed.tokens += update.tokens
        self._unread[placed.replica] -= placed.unread
        placed.unread = 0

    def release(self, request_id: int) -> None:
        placed = self._placed.pop(request_id)
        self._requests[placed.replica] -= 1
        self._unread[placed.replica] -= placed.unread
        self._remember(placed.replica, list(self._pages(placed.tokens, placed.salt)))

    def _pages(self, tokens: list[int], salt: str | None) -> Iterator[int]:
        """A hash of each full page with all before it. A collision costs only time."""
        size, key = self._page_size, hash(salt)
        for end in range(size, len(tokens) + 1 if self._room else 0, size):
            yield (key := hash((key, *tokens[end - size : end])))

    def _remember(self, replica: int, pages: list[int]) -> None:
        cached = self._cached[replica]
        for page in reversed(pages):  # so that the end of a prefix is forgotten first
            cached[page] = None
            cached.move_to_end(page)
        while len(cached) > self._room:
            cached.popitem(last=False)

"""Sends each request to the replica where it will wait least."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import takewhile

from whimbrel.core.request import EngineOutput, Request
from whimbrel.core.settings import Capacity
from whimbrel.scheduler.hashing import PageHashes, PromptHasher

_DECODE_COST = 128  # the prompt tokens that one running request is counted as
_SLACK = 4  # requests that a replica may have beyond one and a half times the fewest


@dataclass
class _Placed:
    replica: int
    tokens: list[int]
    hashes: PageHashes | None  # None if cached prefixes play no part in routing
    prefill_tokens: int  # that it must compute before its first token; then 0


class Router:
    """Chooses a replica by its load and by the prefixes that it has probably cached.

    It never asks the replicas, but remembers the page hashes of what it sent to each.
    """

    def __init__(self, replicas: int, capacity: Capacity, *, prefix_cache: bool) -> None:
        self._page_size, self._max_pages = capacity.page_size, capacity.groups[0].pages
        self._max_num_seqs = capacity.max_num_seqs
        self._hash_prompt = PromptHasher(self._page_size) if prefix_cache and replicas > 1 else None
        self._cached: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in range(replicas)]
        self._requests, self._prefill_tokens = [0] * replicas, [0] * replicas
        self._placed: dict[int, _Placed] = {}

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._placed

    def place(self, request: Request) -> int:
        """Choose the replica for `request`, and count it there until `release`."""
        hashes = self._hash_prompt(request) if self._hash_prompt else None
        pages = hashes.pages if hashes else []
        hits = [len(list(takewhile(cached.__contains__, pages))) for cached in self._cached]
        uncached = [len(request.prompt) - hit * self._page_size for hit in hits]
        fewest = min(self._requests)
        most = min(fewest * 3 // 2 + _SLACK, max(self._max_num_seqs - 1, fewest))

        def cost(replica: int) -> int:
            queued = _DECODE_COST * self._requests[replica] + self._prefill_tokens[replica]
            return queued + uncached[replica]

        replica = min((at for at, count in enumerate(self._requests) if count <= most), key=cost)
        self._placed[request.id] = _Placed(replica, list(request.prompt), hashes, uncached[replica])
        self._requests[replica] += 1
        self._prefill_tokens[replica] += uncached[replica]
        self._remember(replica, pages)
        return replica

    def record(self, output: EngineOutput) -> None:
        """Record a request's new tokens. Its prefill is over."""
        placed = self._placed[output.request_id]
        placed.tokens += output.tokens
        self._prefill_tokens[placed.replica] -= placed.prefill_tokens
        placed.prefill_tokens = 0

    def release(self, request_id: int) -> None:
        """Stop counting a request, and remember that its replica has cached its answer."""
        placed = self._placed.pop(request_id)
        self._requests[placed.replica] -= 1
        self._prefill_tokens[placed.replica] -= placed.prefill_tokens
        if placed.hashes:
            placed.hashes.extend(placed.tokens, len(placed.tokens))
            self._remember(placed.replica, placed.hashes.pages)

    def _remember(self, replica: int, pages: list[bytes]) -> None:
        cached = self._cached[replica]
        for page in reversed(pages):  # so that the end of a prefix is forgotten first
            cached[page] = None
            cached.move_to_end(page)
        while len(cached) > self._max_pages:
            cached.popitem(last=False)

"""A request's progress."""

from array import array
from collections.abc import Iterable, MutableSequence
from dataclasses import dataclass, field

from whimbrel.core.request import Request, TokenLogprobs
from whimbrel.scheduler.hashing import PageHashes
from whimbrel.scheduler.radix import Node


def page_table(pages: Iterable[int] = ()) -> MutableSequence[int]:
    """Every step sends it to the device, which from a list would cost time for each page."""
    return array("i", pages)


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens are known, then planned, then computed. A step closes some of those gaps."""

    request: Request
    tokens: list[int]  # the prompt and the confirmed answer
    hashes: PageHashes
    limit: int  # the length at which it ends
    stop_tokens: frozenset[int]
    waits_for_host: bool  # its next step cannot be planned until the last token is confirmed

    pending: int = 0  # tokens being sampled by steps in flight
    planned: int = 0  # tokens whose keys are in the cache, or will be
    computed: int = 0  # tokens whose keys are in the cache
    steps: int = 0  # in flight

    req_index: int = -1
    pages: MutableSequence[int] = field(default_factory=page_table)
    path: list[Node] = field(default_factory=list)  # the nodes that own its leading pages
    recent: MutableSequence[int] = field(default_factory=page_table)  # for windowed caches
    recent_from: int = 0  # the entries before this have been given back

    cached_tokens: int | None = None  # of the prompt, when it was first admitted
    scores: list[TokenLogprobs] = field(default_factory=list)  # of prompt tokens, so far
    ended: bool = False

    @property
    def known(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def gap(self) -> int:
        """The tokens that could run now. The last token of an answer never has to."""
        if self.waits_for_host and self.pending:
            return 0
        return min(self.known, max(self.limit - 1, len(self.request.prompt))) - self.planned

    @property
    def is_scoring(self) -> bool:
        """Whether prompt logprobs are wanted and still to come."""
        wanted = self.request.params.prompt_logprobs is not None
        return wanted and len(self.scores) < len(self.request.prompt) - 1

    @property
    def reusable(self) -> int:
        """The tokens that a cache may supply: not a row whose logits are needed."""
        return len(self.scores) if self.is_scoring else len(self.tokens) - 1

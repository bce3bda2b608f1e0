"""The scheduler's record of one request."""

import sys
from dataclasses import dataclass, field
from typing import Literal

from whimbrel.core.request import Request, TokenLogprobs
from whimbrel.scheduler.hashing import PageHashes

Status = Literal["waiting", "running", "ended"]
"""An ended sequence keeps its request index and its pages until its last step has retired."""


@dataclass(eq=False, slots=True)
class Sequence:
    """A request's tokens and progress. Each token is first known, then planned, then computed."""

    request: Request
    tokens: list[int]  # the prompt and the confirmed answer
    hashes: PageHashes  # of the prompt's full pages, and of the answer's that are computed
    limit: int  # the length at which it ends
    stop_tokens: frozenset[int]
    waits_for_host: bool  # its next step cannot be planned until the last token is confirmed
    max_cached: int  # the context; or `Capacity.rope_switch`, until it is longer than that
    job: int  # shared by the sequences of one caller

    status: Status = "waiting"
    req_index: int = -1
    pending: int = 0  # tokens being sampled by steps in flight
    planned: int = 0  # tokens that are in the caches, or will be
    computed: int = 0  # tokens that are in the caches
    steps: int = 0  # in flight
    is_held: bool = False  # it waits for the host, whose next mask is late
    strikes: int = 0  # the failed steps that it may have caused
    fetchable: int | None = None  # while it waits: its hit with pages from elsewhere, once asked

    # These two keep cache groups out of a decode, except at a page border.
    allocated: int = 0  # the page border up to which every group has room
    next_commit: int = 0  # the value of `computed` at which groups next have work to do

    cached_tokens: int | None = None  # of the prompt, when it was first admitted
    most_cached: int = sys.maxsize  # the rest of its hit was computed for it, by another server
    admitted_time: float = 0.0  # from time.perf_counter(), for metrics only
    scores: list[TokenLogprobs] = field(default_factory=list)  # of prompt tokens, so far

    @property
    def gap(self) -> int:
        """The number of tokens that could run now."""
        if self.waits_for_host and (self.pending or self.is_held):
            return 0
        known = len(self.tokens) + self.pending
        if known == self.limit > len(self.request.prompt):
            known -= 1  # the last token of an answer never has to run
        return (known if known < self.max_cached else self.max_cached) - self.planned

    @property
    def is_scoring(self) -> bool:
        """Whether prompt logprobs are wanted and still to come."""
        wanted = self.request.params.prompt_logprobs is not None
        return wanted and len(self.scores) < len(self.request.prompt) - 1

    @property
    def reusable(self) -> int:
        """The most tokens that may come from the prefix cache: none whose logits are needed."""
        return len(self.scores) if self.is_scoring else len(self.tokens) - 1

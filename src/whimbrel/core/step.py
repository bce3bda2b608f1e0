"""The scheduler's orders for one step, and the runner's answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from whimbrel.core.request import Request, TokenLogprobs

PENDING = -1
"""Stands for the token that a step still in flight is sampling. Only the device knows it."""

NOT_FINITE = -2
"""Is sampled in place of a token from logits that hold a NaN or an infinity."""


@dataclass(slots=True)
class Chunk:
    """The tokens that one request runs in one step: a decode, a prompt, or part of a prompt."""

    request: Request
    req_index: int  # the request's row in the runner's per-request state
    start: int  # tokens before these; their keys are in the cache
    tokens: list[int]
    pages: Sequence[int]  # covers at least `start + len(tokens)` tokens
    samples: bool  # whether the last row chooses a token
    targets: list[int]  # prompt tokens to score, one for each leading row
    recent: Sequence[int] = ()  # like `pages`, in the pool of windowed caches
    history: Sequence[int] = ()  # all of the request's confirmed tokens


@dataclass(slots=True)
class NewRequest:
    """A request that takes a seat, for the first time or after preemption."""

    request: Request
    req_index: int
    answer: list[int]  # what it has generated so far


@dataclass(slots=True)
class StepPlan:
    """One forward pass. Chunks of a single token come first."""

    chunks: list[Chunk] = field(default_factory=list)
    new_requests: list[NewRequest] = field(default_factory=list)
    tail: int = 0  # if set, all chunks decode, and their pages hold so many guesses too

    @property
    def only_decodes(self) -> bool:
        """Whether every chunk runs the last token of an answer that is under way."""
        return not self.new_requests and all(
            len(chunk.tokens) == 1 and chunk.start >= len(chunk.request.prompt) and chunk.samples
            for chunk in self.chunks
        )


@dataclass(slots=True)
class ChunkResult:
    tokens: list[int] = field(default_factory=list)  # all but the last of them are in the cache
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    scores: list[TokenLogprobs] = field(default_factory=list)  # one for each target


StepResult = list[ChunkResult]
"""One entry for each chunk of the plan, in its order."""

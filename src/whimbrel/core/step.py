"""The scheduler's plan for one step, and the runner's result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from whimbrel.core.cache import CacheKind
from whimbrel.core.request import MediaSpan, Request, TokenLogprobs

PENDING = -1
"""A placeholder for the token, or the run of them, that a step in flight is sampling."""

NOT_FINITE = -2
"""What is sampled in place of a token from logits that hold a NaN or an infinity."""


@dataclass(slots=True)
class Chunks:
    """The tokens of one forward pass, as columns with an entry for each chunk.

    A chunk is what one request runs: a decode, a prompt, or part of a prompt. Chunks of a single
    token come first.
    """

    req_indices: list[int] = field(default_factory=list)  # rows of the runner's per-request state
    starts: list[int] = field(default_factory=list)  # the tokens before it, which are cached
    lengths: list[int] = field(default_factory=list)
    samples: list[bool] = field(default_factory=list)  # whether its last row chooses a token
    tokens: list[int] = field(default_factory=list)  # of all chunks, end to end
    # By chunk, where there are any: the prompt tokens to score, one for each leading row.
    targets: dict[int, list[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.req_indices)

    @classmethod
    def uniform(cls, req_indices: list[int], starts: list[int], tokens: list[int]) -> Self:
        """Chunks that all sample, and share `tokens` equally."""
        count = len(req_indices)
        return cls(req_indices, starts, [len(tokens) // count] * count, [True] * count, tokens)

    def padded(self, size: int, req_index: int, start: int = 0) -> "Chunks":
        """These chunks of one length, then more of that length in `req_index`, up to `size`."""
        missing, length = size - len(self), self.lengths[0] if self else 1
        if not missing:
            return self
        return Chunks.uniform(
            self.req_indices + [req_index] * missing,
            self.starts + [start] * missing,
            self.tokens + [0] * (missing * length),
        )

    def padded_around(self, decodes: int, tokens: int, req_index: int) -> "Chunks":
        """So many `decodes` in `req_index`, these chunks, and one of `tokens` more, if any."""
        last = [tokens] if tokens else []
        return Chunks(
            [req_index] * decodes + self.req_indices + [req_index] * len(last),
            [0] * decodes + self.starts + [0] * len(last),
            [1] * decodes + self.lengths + last,
            [True] * decodes + self.samples + [False] * len(last),
            [0] * decodes + self.tokens + [0] * tokens,
        )


@dataclass(slots=True)
class NewRequest:
    """A request that is given a request index, for the first time or after preemption."""

    request: Request
    req_index: int
    history: Sequence[int]  # its confirmed tokens: the scheduler's own list, which goes on growing
    position_offset: int = 0  # see `Capacity.rope_switch`

    @property
    def answer(self) -> Sequence[int]:
        """What it has generated so far."""
        return self.history[len(self.request.prompt) :]


class TableUpdate(NamedTuple):
    """New values for the entries of one request's page table, from `first` on."""

    req_index: int
    first: int
    pages: list[int]


@dataclass(slots=True)
class GroupPlan:
    """What the runner must do to one cache group in a step, besides the forward pass."""

    # The group's own queues. The runner empties them, so a plan that never runs loses nothing.
    table_updates: list[TableUpdate]
    page_copies: list[tuple[int, int]]  # source and target, to copy in order before the pass
    to_encode: list[tuple[int, bytes]] = field(default_factory=list)  # request index, input


class Encoding(NamedTuple):
    """A part of the work on one image, which is done before the forward pass."""

    request_id: int  # that is waiting for it
    span: MediaSpan
    key: bytes  # of its features
    share: float  # of the work, which is done after this part
    kept: frozenset[bytes] | None  # in the first part: the keys whose features are still cached


@dataclass(slots=True)
class StepPlan:
    """One forward pass, with the changes to caches that go with it."""

    chunks: Chunks = field(default_factory=Chunks)
    requests: list[Request] = field(default_factory=list)  # one for each chunk
    groups: dict[CacheKind, GroupPlan] = field(default_factory=dict)
    new_requests: list[NewRequest] = field(default_factory=list)
    budget: int = 0  # the tokens that the step has not spent
    prefill_tokens: int = 0  # those that it has spent on prompts
    tail: int = 0  # if set, all chunks decode, and their pages hold so many draft tokens too
    # The `tail` of the plan before, if that is still in flight. The chunks then start as if it
    # accepted no draft token, and their pages hold so many tokens more. The device moves them on.
    slack: int = 0
    encodings: list[Encoding] = field(default_factory=list)
    # The keys of the images' features that the chunks may read, by request id and digest.
    image_keys: dict[tuple[int, bytes], bytes] = field(default_factory=dict)
    prefill_rows: int = 0  # the tokens in chunks that do not decode

    @property
    def only_decodes(self) -> bool:
        """Whether every chunk runs the last token of an answer that is under way."""
        chunks = self.chunks
        return (
            not self.new_requests
            and len(chunks.tokens) == sum(chunks.samples)
            and all(
                start >= len(request.prompt)
                for start, request in zip(chunks.starts, self.requests, strict=True)
            )
        )


@dataclass(slots=True)
class StepResult:
    """What a step produced, by the index of each chunk in its plan."""

    tokens: list[list[int]]  # those sampled; all but a chunk's last are in the cache
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # of `tokens`, if wanted
    scores: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # of `Chunks.targets`
    pooled: dict[int, bytes] = field(default_factory=dict)  # as in `EngineOutput`


Wait = Callable[[], StepResult]
"""A function that waits for a step that was launched, and returns its result."""

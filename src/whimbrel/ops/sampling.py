"""Sampling and logprobs, with their state on the device: a row for each running request."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import Any

from whimbrel.core.sampling import SAMPLING_FIELDS
from whimbrel.ops.tensor import Tensor


def _columns(name: str, kinds: tuple[type, ...], **more: int) -> Any:
    """An `IntEnum` of the columns that `SamplingParams` declares for fields of these types."""
    columns = more | {
        field.name.upper(): field.column
        for field in SAMPLING_FIELDS
        if field.kind in kinds and field.column is not None
    }
    if sorted(columns.values()) != list(range(len(columns))):
        raise ValueError(f"the columns of {name} must count up from 0, not {columns}")
    return IntEnum(name, sorted(columns.items(), key=lambda item: item[1]), module=__name__)


FloatParam = _columns("FloatParam", (float,))
"""The columns of `SamplerState.floats`. A `TEMPERATURE` of 0 is greedy: the lowest id on a tie."""

IntParam = _columns("IntParam", (int, bool), SEED_LOW=1, SEED_HIGH=2, USES=3)
"""The columns of `SamplerState.ints`. A `TOP_K` of 0 keeps every token."""


class Uses(IntFlag):
    """Which of a request's vocabulary-wide rows in `SamplerState` are valid. Others are stale."""

    BIAS = 1
    COUNTS = 2
    ALLOWED = 4


@dataclass(frozen=True)
class SamplerState:
    """The sampling parameters and token history of each running request, on the device."""

    floats: Tensor  # [requests, len(FloatParam)], float32
    ints: Tensor  # [requests, len(IntParam)], int32
    bias: Tensor  # [requests, vocab], float32
    counts: Tensor  # [requests, vocab], int32: 2 × times generated + 1 if in the prompt
    allowed: Tensor  # [requests, ⌈vocab / 32⌉], int32: bit t % 32 of word t // 32 admits token t
    last_tokens: Tensor  # [requests], int32


class SamplingOps(ABC):
    """Ops that choose and score tokens."""

    @abstractmethod
    def fill_pending(self, tokens: Tensor, req_indices: Tensor, state: SamplerState) -> None:
        """Replace each `PENDING` in `tokens[:len(req_indices)]` with its request's last token."""

    @abstractmethod
    def sample(
        self, logits: Tensor, req_indices: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        """Choose a token for each row of `[rows, vocab]`, leaving `logits` as they are.

        The draw depends only on the request's seed and the row's position. The token is also
        written to the request's `last_tokens` and, if it uses them, its `counts`. A row that is not
        all finite gives `NOT_FINITE`, but writes a valid token, which a step in flight may run.
        """

    @abstractmethod
    def process_logits(self, logits: Tensor, req_indices: Tensor, state: SamplerState) -> Tensor:
        """Return the logits `[rows, vocab]` that `sample` would draw from, if it were called next.

        Tokens that a mask or a filter drops are −∞. A greedy row has no temperature or filters.
        """

    @abstractmethod
    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        """Score `tokens` `[rows]` and find each row's `top` likeliest, the lower id first on a tie.

        Returns int32 ids and float32 logprobs `[rows, 1 + top]`, column 0 being `tokens`, and
        their int32 ranks `[rows]`: 1 + the number of strictly likelier tokens. A NaN or +∞ makes
        all of its row's logprobs NaN. `NOT_FINITE` is scored as token 0.
        """

"""The sampler's state on the device: one row, or seat, for each running request."""

from dataclasses import dataclass
from enum import IntEnum, IntFlag

from whimbrel.ops.tensor import Tensor


class FloatParam(IntEnum):
    """The columns of `SamplerState.floats`."""

    TEMPERATURE = 0  # 0 is greedy: the largest logit, and the lowest id on a tie
    TOP_P = 1
    MIN_P = 2
    REPETITION_PENALTY = 3
    FREQUENCY_PENALTY = 4
    PRESENCE_PENALTY = 5


class IntParam(IntEnum):
    """The columns of `SamplerState.ints`."""

    TOP_K = 0  # 0 keeps every token
    SEED_LOW = 1
    SEED_HIGH = 2
    USES = 3


class Uses(IntFlag):
    """Which of a seat's vocabulary-wide rows are set. The others hold stale data."""

    BIAS = 1
    COUNTS = 2
    ALLOWED = 4


@dataclass(frozen=True)
class SamplerState:
    floats: Tensor  # [requests, len(Real)], float32
    ints: Tensor  # [requests, len(Whole)], int32
    bias: Tensor  # [requests, vocab], float32
    counts: Tensor  # [requests, vocab], int32: 2 × times generated + 1 if in the prompt
    allowed: Tensor  # [requests, ⌈vocab / 32⌉], int32: bit t % 32 of word t // 32 admits token t
    last_tokens: Tensor  # [requests], int32

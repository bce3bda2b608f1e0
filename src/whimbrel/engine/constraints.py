"""The interface of constraints on the next token, and fixed schedules of token masks."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from whimbrel.core.request import TimestampRules, TokenMask
from whimbrel.ops.tensor import Array


class MaskLate(Exception):
    """A constraint that runs elsewhere has not sent its next mask yet."""


class Constraint(Protocol):
    """Limits which tokens may come next, as a grammar does."""

    def allowed(self) -> Array:
        """The mask of the next token: int32 `[⌈vocab / 32⌉]`.

        Bit `t % 32` of word `t // 32` admits token `t`. Only between two draft tokens may this
        raise `MaskLate`: before a step, the caller has the engine `hold` such a request.
        """

    def accept(self, token: int) -> None:
        """Advance past a token that was sampled."""


def token_mask(choices: TokenMask, vocab_size: int) -> Array:
    """Pack `choices` into a bit mask, in the form of `Constraint.allowed`."""
    return _pack(_flags(choices, vocab_size))


class MaskSchedule:
    """A constraint that applies one of `masks` to each token, and then always the last."""

    def __init__(self, masks: Sequence[TokenMask], vocab_size: int) -> None:
        *opening, last = masks
        self._masks = [token_mask(choices, vocab_size) for choices in reversed(opening)]
        self._flags, self._rules = _flags(last, vocab_size), last.timestamps
        self._tokens: list[int] = []  # chosen under the last entry

    def allowed(self) -> Array:
        if self._masks:
            return self._masks[-1]
        if self._rules:
            return _pack(_apply_timestamp_rules(self._flags, self._rules, self._tokens))
        return _pack(self._flags)

    def accept(self, token: int) -> None:
        if self._masks:
            self._masks.pop()
        else:
            self._tokens.append(token)


def _apply_timestamp_rules(flags: Array, rules: TimestampRules, tokens: list[int]) -> Array:
    """Narrow `flags` so that each segment is a timestamp, text and a later timestamp.

    Whisper has one more rule, which needs the logits: see `runner.timestamps`.
    """
    flags = flags.copy()
    if not tokens:
        flags[: rules.first] = False
        flags[rules.latest_start + 1 :] = False
        return flags
    latest = max(tokens)
    if tokens[-1] < rules.first:  # inside a segment, which must not be empty
        flags[rules.first : latest + 1] = False
    elif len(tokens) == 1 or tokens[-2] >= rules.first:  # a segment has just begun
        flags[rules.first :] = False
    else:  # a segment has just ended
        flags[: rules.end_of_text] = False
        flags[rules.first : latest] = False
    return flags


def _flags(choices: TokenMask, vocab_size: int) -> Array:
    """Expand `choices` to a bool for each token, padded to whole words of a mask."""
    flags = np.full(vocab_size + -vocab_size % 32, not choices.only)
    flags[[token for token in choices.tokens if 0 <= token < vocab_size]] = choices.only
    return flags


def _pack(flags: Array) -> Array:
    return np.packbits(flags, bitorder="little").view(np.int32)

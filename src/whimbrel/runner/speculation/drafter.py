"""The interface of drafters, and the n-gram drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from whimbrel.core.cache import CacheKind
from whimbrel.core.step import Chunks, StepPlan
from whimbrel.ops.backend import Backend
from whimbrel.ops.speculation import Tree

_LONGEST, _SHORTEST = 4, 2  # tokens in a match
_TOKEN_BYTES = 4


class Drafter(ABC):
    """Proposes the draft tokens of a step in which every chunk decodes."""

    needs_history = False  # whether the host must have read all tokens so far

    def __init__(self) -> None:
        self._histories: dict[int, Sequence[int]] = {}  # confirmed tokens, by request index

    def observe(self, plan: StepPlan) -> None:
        """Take note of a plan that is about to run, with or without speculation."""
        for new_request in plan.new_requests:
            self._histories[new_request.req_index] = new_request.history

    def note_filled(self, kind: CacheKind, pages: Sequence[int]) -> None:  # noqa: B027 (optional)
        """Take note of pages that were filled from elsewhere, but not in the draft's caches."""

    def note_accepted(self, chunks: Chunks, lens: Sequence[int]) -> None:  # noqa: B027 (optional)
        """Take note of how many tokens a cycle gave, perhaps after the next one was launched."""

    @abstractmethod
    def prepare(self, chunks: Chunks, depth: int, slack: int) -> bool:
        """Catch up with the requests' tokens, and return whether there is anything to draft.

        `slack` is the depth of the cycle in flight, if there is one.
        """

    @abstractmethod
    def draft(self, chunks: Chunks, tree: Tree) -> None:
        """Write the draft tokens into `tree`, which may have more requests, as padding."""


class NgramDrafter(Drafter):
    """Proposes what followed a request's latest tokens the last time that they occurred in it."""

    needs_history = True

    def __init__(self, ops: Backend) -> None:
        super().__init__()
        self._ops = ops
        self._texts: dict[int, bytearray] = {}  # the histories as bytes, for the speed of `rfind`
        self._draft_tokens: list[list[int]] = []

    def observe(self, plan: StepPlan) -> None:
        super().observe(plan)
        for new_request in plan.new_requests:
            self._texts[new_request.req_index] = bytearray()

    def prepare(self, chunks: Chunks, depth: int, slack: int) -> bool:
        self._draft_tokens = [self._continuation(each, depth) for each in chunks.req_indices]
        return any(self._draft_tokens)

    def draft(self, chunks: Chunks, tree: Tree) -> None:
        tokens = np.zeros(tree.tokens.shape, np.int32)
        for row, draft_tokens in zip(tokens, self._draft_tokens, strict=False):
            row[: len(draft_tokens)] = draft_tokens
        self._ops.write(tree.tokens, tokens)

    def _continuation(self, req_index: int, depth: int) -> list[int]:
        text, history = self._texts[req_index], self._histories[req_index]
        text += np.array(history[len(text) // _TOKEN_BYTES :], np.int32).tobytes()
        for length in range(_LONGEST, _SHORTEST - 1, -1):
            ending = text[-length * _TOKEN_BYTES :]
            found = text.rfind(ending, 0, len(text) - _TOKEN_BYTES)
            while found > 0 and found % _TOKEN_BYTES:  # across the borders of tokens
                found = text.rfind(ending, 0, found + len(ending) - 1)
            if found >= 0:
                start = found // _TOKEN_BYTES + length
                following = history[start : start + depth]
                return [following[i % len(following)] for i in range(depth)]  # a loop goes on
        return []

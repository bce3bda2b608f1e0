"""What verification needs of a drafter, and the simplest one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from whimbrel.core.step import Chunk, StepPlan
from whimbrel.ops.backend import Backend
from whimbrel.ops.speculation import Tree

_LONGEST, _SHORTEST = 4, 2  # tokens in a match
_TOKEN_BYTES = 4


class Drafter(ABC):
    @abstractmethod
    def observe(self, plan: StepPlan) -> None:
        """Is shown every plan before it runs."""

    @abstractmethod
    def prepare(self, chunks: Sequence[Chunk], depth: int) -> int:
        """Do the work that has piled up, and return the depth that can be drafted, at most this."""

    @abstractmethod
    def draft(self, chunks: Sequence[Chunk], tree: Tree) -> None:
        """Fill in the guesses. `tree` may have room for more requests, as padding."""


class NgramDrafter(Drafter):
    """Guesses that the latest tokens will go on as they did the last time they were seen."""

    def __init__(self, ops: Backend) -> None:
        self._ops = ops
        self._texts: dict[int, bytearray] = {}  # by seat; bytes, for the speed of `rfind`
        self._draft_tokens: list[list[int]] = []

    def observe(self, plan: StepPlan) -> None:
        for new_request in plan.new_requests:
            self._texts[new_request.req_index] = bytearray()

    def prepare(self, chunks: Sequence[Chunk], depth: int) -> int:
        self._draft_tokens = [self._continuation(chunk, depth) for chunk in chunks]
        return depth if any(self._draft_tokens) else 0

    def draft(self, chunks: Sequence[Chunk], tree: Tree) -> None:
        tokens = np.zeros(tree.tokens.shape, np.int32)
        for row, draft_tokens in zip(tokens, self._draft_tokens, strict=False):
            row[: len(draft_tokens)] = draft_tokens
        self._ops.write(tree.tokens, tokens)

    def _continuation(self, chunk: Chunk, depth: int) -> list[int]:
        text, history = self._texts[chunk.req_index], chunk.history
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

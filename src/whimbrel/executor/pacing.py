"""Sizes prefill chunks by time, so that a long prompt does not freeze running streams."""

_STEP_SECONDS = 0.3
_FEWEST_TOKENS = 16  # which cost little more than a decode, since both read all the weights


class PrefillPacer:
    """Learns how many prompt tokens fit in a step of `_STEP_SECONDS`.

    It starts low and doubles, so a GPU is at `most` after a few steps, and stays there.
    """

    def __init__(self, most: int) -> None:
        self._most, self.tokens = most, min(2 * _FEWEST_TOKENS, most)

    def note(self, tokens: int, seconds: float) -> None:
        """Take in the time of a step that had so many prompt tokens."""
        fitting = int(tokens * _STEP_SECONDS / seconds)
        if seconds < _STEP_SECONDS:  # a short prompt says little about a long one
            fitting = max(min(fitting, 2 * tokens), self.tokens)
        self.tokens = min(max(fitting, _FEWEST_TOKENS), self._most)

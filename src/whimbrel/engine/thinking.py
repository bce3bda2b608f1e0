"""Closes an answer's reasoning once its budget of tokens is spent."""

import codecs
from collections.abc import Callable

from whimbrel.core.grammar import ThinkingBudget


class ThinkingCounter:
    """Counts one answer's reasoning. It follows the text, since a tag may be several tokens."""

    def __init__(self, budget: ThinkingBudget, bytes_of: Callable[[list[int]], bytes]) -> None:
        self._budget, self._bytes_of = budget, bytes_of
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._text = ""  # that may be the start of a tag
        self._left = budget.tokens
        self._closing = list(budget.closing_tokens)
        self._is_open, self._is_over = not budget.opener, False

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, if any. A character is never cut in two."""
        is_spent = self._is_open and self._left <= 0 and not self._decoder.getstate()[0]
        return self._closing[0] if is_spent and not self._is_over else None

    def accept(self, token: int) -> None:
        if self._is_over:
            return
        if self.forced_token is not None:
            del self._closing[0]
            self._is_over = not self._closing
            return
        opener, closer = self._budget.opener, self._budget.closer
        text = self._text + self._decoder.decode(self._bytes_of([token]))
        if self._is_open:
            self._left -= 1
            self._text, self._is_over = text[-len(closer) :], closer in text
        else:
            self._text = text = text.lstrip()
            self._is_open = text.startswith(opener)
            self._is_over = not (self._is_open or opener.startswith(text))

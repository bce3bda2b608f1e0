"""Keeps the control tokens that a conversation spells out from acting as real ones.

Before rendering, each is replaced by a placeholder. Afterwards the placeholder is encoded as the
token's plain text, which gives the ids of `sanitize_control_tokens` in transformers.
"""

import re
import secrets
from collections.abc import Callable, Collection, Container, Mapping
from functools import partial
from itertools import groupby
from typing import Any

from whimbrel.core.errors import ContextExceeded, RequestError
from whimbrel.text.tokenizer import Tokenizer


class ControlTokens:
    """The tokens that give a chat its structure, and their placeholders."""

    def __init__(self, tokenizer: Tokenizer, texts: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self.pattern = re.compile(_any_of(sorted(texts)) if texts else "(?!)")
        # Digits pass unchanged through a template's filters, such as tojson, string and upper.
        prefix = f"{secrets.randbelow(10**18):018}"
        self.placeholders = {text: f"{prefix}{index:06}" for index, text in enumerate(texts)}
        self._texts = {placeholder: text for text, placeholder in self.placeholders.items()}
        self._placeholder = re.compile(f"({prefix}[0-9]{{6}})")

    def restore(self, rendered: str) -> str:
        return self._placeholder.sub(lambda match: self._texts.get(match[0], match[0]), rendered)

    def encode(self, rendered: str) -> list[int]:
        first, *rest = self._placeholder.split(rendered)
        tokens = self._tokenizer.encode(first, special=False)
        for placeholder, following in zip(rest[::2], rest[1::2], strict=True):
            tokens += self._tokenizer.encode_as_text(self._texts.get(placeholder, placeholder))
            tokens += self._tokenizer.encode_continuation(following)
        return tokens


class Escaper:
    """Puts placeholders into the values of one request, and records which tokens it `found`."""

    def __init__(self, control: ControlTokens, limit: int) -> None:
        self._control, self._limit = control, limit
        self._count = 0
        self.found: set[str] = set()

    def __call__(self, value: Any, only: Container[str] | None = None) -> Any:
        """Return `value` with its control tokens replaced, or `only` those."""
        try:
            return self._escape(value, partial(self._placeholder_for, only))
        except RecursionError:
            raise RequestError("messages or tools are nested too deeply", "messages") from None

    def _escape(self, value: Any, replace: Callable[[re.Match[str]], str]) -> Any:
        if isinstance(value, str):
            return self._control.pattern.sub(replace, value)
        if isinstance(value, list | tuple):
            return [self._escape(item, replace) for item in value]
        if isinstance(value, Mapping):
            return {self._escape(k, replace): self._escape(v, replace) for k, v in value.items()}
        return value

    def _placeholder_for(self, only: Container[str] | None, match: re.Match[str]) -> str:
        if only is not None and match[0] not in only:
            return match[0]
        self.found.add(match[0])
        self._count += 1
        if self._count > self._limit:
            message = f"the prompt is far past the context limit of {self._limit} tokens"
            raise ContextExceeded(message, "prompt", self._limit)
        return self._control.placeholders[match[0]]


def _any_of(texts: list[str]) -> str:
    """A regex for the longest of these sorted texts.

    It branches letter by letter, since `re` would try a thousand alternatives at every `<`.
    """
    if len(texts) == 1:
        return re.escape(texts[0])
    branches = [
        re.escape(letter) + _any_of([text[1:] for text in group])
        for letter, group in groupby(filter(None, texts), key=lambda text: text[0])
    ]
    return f"(?:{'|'.join(branches)})" + ("" if texts[0] else "?")

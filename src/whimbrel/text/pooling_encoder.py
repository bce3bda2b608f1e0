"""Encodes texts and pairs for a model that embeds or scores, and cuts them to a limit."""

import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

from whimbrel.core.errors import RequestError
from whimbrel.core.memory import reserved
from whimbrel.text.control_tokens import ControlTokens, Escaper
from whimbrel.text.template import Template
from whimbrel.text.tokenizer import WORKSPACE, Tokenizer

Text = str | tuple[str, str]

_BLOCK = 64  # texts that are encoded together, which bounds the tokenizer's memory
_CHARACTERS_EACH, _MARGIN = 16, 64  # far above what a token usually spans, or a cut word changes


class Encoded(NamedTuple):
    tokens: list[int]
    second_start: int | None = None  # in a pair, the first token of type 1


class PoolingEncoder:
    """Adds the tokenizer's special tokens to texts and pairs, and keeps them when it cuts."""

    def __init__(self, tokenizer: Tokenizer, *, lower_case: bool) -> None:
        self._tokenizer, self._lower_case = tokenizer, lower_case
        self._plain = self._copy() if lower_case else tokenizer.inner
        self._cutting_lock = threading.Lock()

    def encode(self, texts: Iterable[Text], cut_at: int | None) -> Iterator[Encoded]:
        """Encode in blocks, on all cores. With `cut_at`, no result has more tokens than that."""
        rest = iter(texts)
        while block := list(islice(rest, _BLOCK)):
            size = sum(len(part.encode()) for text in block for part in _parts(text))
            with reserved(WORKSPACE * size, "the tokenising of its texts"):
                encodings = self._plain.encode_batch_fast(block)
            for text, encoding in zip(block, encodings, strict=True):
                if cut_at is not None and len(encoding) > cut_at:
                    encoding = self._cut(text, cut_at)
                types = () if isinstance(text, str) else encoding.type_ids
                yield Encoded(encoding.ids, types.index(1) if 1 in types else None)

    def shortened(self, text: str, tokens: int) -> str:
        """Return `text`, or a start of it that is well past `tokens`, without encoding the rest."""
        size = _CHARACTERS_EACH * (tokens + _MARGIN)
        while size < len(text):
            if len(self._tokenizer.encode(text[:size], special=False)) > tokens + _MARGIN:
                return text[:size]
            size *= 4
        return text

    def prefix_length(self, prefix: str) -> int:
        """The tokens that `prefix` puts before a text, with any special token that opens it."""
        ids = self._plain.encode(prefix).ids
        return len(ids) - bool(ids and ids[-1] in self._tokenizer.special_tokens)

    def _cut(self, text: Text, tokens: int) -> tokenizers.Encoding:
        """Drop a text's end. In a pair, the longer text loses its end first."""
        parts = _parts(text)
        _check_room(tokens, self._plain.num_special_tokens_to_add(len(parts) > 1) + len(parts))
        with self._cutting_lock:
            self._cutting.enable_truncation(tokens)
            return self._cutting.encode_batch_fast([text])[0]

    @cached_property
    def _cutting(self) -> tokenizers.Tokenizer:
        return self._copy()  # truncation is a setting of a tokenizer, not of a call

    def _copy(self) -> tokenizers.Tokenizer:
        copy = tokenizers.Tokenizer.from_str(self._tokenizer.to_json())
        if self._lower_case:
            steps = [normalizers.Lowercase(), copy.normalizer]
            copy.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return copy


class PairTemplate:
    """Writes a pair for a causal reranker, whose template takes the roles query and document."""

    def __init__(self, tokenizer: Tokenizer, source: str, variables: dict[str, str]) -> None:
        self._tokenizer, self._template, self._variables = tokenizer, Template(source), variables
        written = [text for text in tokenizer.added_tokens if text in self._template.literal_text]
        self._control = ControlTokens(tokenizer, {*written, *tokenizer.special_tokens.values()})
        rendered = self._render(None, "\0", "\1")
        if "\0" not in rendered or "\1" not in rendered:
            raise RequestError(
                "this reranker's chat template does not write the roles query and document: "
                "start it with a chat_template that does",
                "model",
            )
        self._ending = tokenizer.encode(rendered.rpartition("\1")[2], special=False)

    def encode(self, pair: tuple[str, str], instruction: str | None, cut_at: int | None) -> Encoded:
        """A cut keeps what the template writes after the document, where the score is read."""
        escape = Escaper(self._control, 2**31)
        tokens = self._control.encode(self._render(*escape([instruction, *pair])))
        if cut_at is None or len(tokens) <= cut_at:
            return Encoded(tokens)
        _check_room(cut_at, len(self._control.encode(self._render(escape(instruction), "", ""))))
        return Encoded(tokens[: cut_at - len(self._ending)] + self._ending)

    def _render(self, instruction: str | None, query: str, document: str) -> str:
        given = {"system": instruction or None, "query": query, "document": document}
        messages = [{"role": role, "content": it} for role, it in given.items() if it is not None]
        return self._template.render({**self._variables, "messages": messages})


def _parts(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def _check_room(tokens: int, least: int) -> None:
    if tokens < least:
        message = f"truncate_prompt_tokens is {tokens}, but this model's inputs need {least}"
        raise RequestError(message, "truncate_prompt_tokens")

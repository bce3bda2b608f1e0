"""Incremental decoding of token ids to text."""

from codecs import utf_8_decode
from collections.abc import Iterable

from whimbrel.text.tokenizer import Pieces


class Detokenizer:
    """Decodes a stream of tokens at a fixed cost for each, and never splits a character."""

    __slots__ = ("_drops_space", "_piece", "_unfinished")

    def __init__(self, pieces: Pieces, *, drops_space: bool = False) -> None:
        self._piece = pieces.__getitem__
        self._drops_space = drops_space
        self._unfinished = b""  # the first bytes of a character

    def feed(self, tokens: Iterable[int], *, last: bool = False) -> str:
        data = self._unfinished + b"".join(map(self._piece, tokens))
        text, used = utf_8_decode(data, "replace", last)
        self._unfinished = data[used:]
        if self._drops_space and text:
            self._drops_space = False
            return text.removeprefix(" ")
        return text

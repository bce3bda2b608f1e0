"""Incremental decoding of token ids to text."""

from codecs import getincrementaldecoder
from collections.abc import Iterable

from whimbrel.text.tokenizer import Pieces


class Detokenizer:
    """Decodes a stream of tokens at a fixed cost for each, and never splits a character."""

    __slots__ = ("_decode", "_drops_space", "_piece")

    def __init__(self, pieces: Pieces, *, drops_space: bool = False) -> None:
        self._piece = pieces.__getitem__
        self._drops_space = drops_space
        self._decode = getincrementaldecoder("utf-8")("replace").decode

    def feed(self, tokens: Iterable[int], *, last: bool = False) -> str:
        text = self._decode(b"".join(map(self._piece, tokens)), last)
        if self._drops_space and text:
            self._drops_space = False
            return text.removeprefix(" ")
        return text

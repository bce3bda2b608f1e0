"""A buffer of streamed text, which parsers read as if the whole text were there.

A parser is a generator, which yields when it needs more. It never sees where the text was cut,
so its result cannot depend on that.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from whimbrel.text.markers import split_at_marker

T = TypeVar("T")
Wait = Generator[None, None, T]
Sink = Callable[[str], object]

_JSON_DELIMITER = re.compile(r'["\\{}\[\]]')


class Reader:
    """Streamed text. Each method is a generator that yields until enough has arrived."""

    def __init__(self) -> None:
        self.text = ""  # arrived, and not yet taken
        self.ended = False
        self.taken: list[str] = []  # so that what was not a call after all can be given back
        self.in_value = False  # waiting in the middle of a name or an argument

    def stream_until(self, sink: Sink, *markers: str) -> Wait[str | None]:
        """Send text to `sink` up to the first of `markers`, which is taken, or to the end."""
        while True:
            before, marker, _ = split_at_marker(self.text, markers)
            sink(self._take(len(self.text) if self.ended and not marker else len(before)))
            if marker:
                return self._take(len(marker))
            if self.ended:
                return None
            yield

    def read_until(self, *markers: str) -> Wait[tuple[str, str | None]]:
        pieces: list[str] = []
        self.in_value = True
        marker = yield from self.stream_until(pieces.append, *markers)
        self.in_value = False
        return "".join(pieces), marker

    def look_ahead(self, *markers: str) -> Wait[str]:
        """Return the text up to the first of `markers`, or to the end, without taking it."""
        taken, self.taken = self.taken, []
        pieces: list[str] = []
        yield from self.stream_until(pieces.append, *markers)
        self.text, self.taken = "".join(self.taken) + self.text, taken
        return "".join(pieces)

    def read_whitespace(self) -> Wait[str]:
        """Take the whitespace that comes next."""
        pieces = []
        while True:
            pieces.append(self._take(len(self.text) - len(self.text.lstrip())))
            if self.text or self.ended:
                return "".join(pieces)
            yield

    def peek(self, marker: str) -> Wait[bool]:
        """Skip whitespace, and say whether `marker` comes next."""
        while True:
            self._take(len(self.text) - len(self.text.lstrip()))
            if self.ended or len(self.text) >= len(marker) or not marker.startswith(self.text):
                return self.text.startswith(marker)
            yield

    def accept(self, marker: str) -> Wait[bool]:
        if seen := (yield from self.peek(marker)):
            self._take(len(marker))
        return seen

    def stream_json(self, sink: Sink) -> Wait[None]:
        """Send the object or array that comes next, if one does. Only its brackets are checked."""
        if not ((yield from self.peek("{")) or (yield from self.peek("["))):
            return
        self.in_value = True
        yield from self._stream_brackets(sink)
        self.in_value = False

    def _stream_brackets(self, sink: Sink) -> Wait[None]:
        depth, quoted, escaped = 0, False, -1  # the index of the character after a backslash
        while True:
            for match in _JSON_DELIMITER.finditer(self.text):
                char = match[0]
                if match.start() == escaped:
                    continue
                if char == '"':
                    quoted = not quoted
                elif char == "\\":
                    escaped = match.end()
                elif not quoted:
                    depth += 1 if char in "{[" else -1
                    if not depth:
                        sink(self._take(match.end()))
                        return
            escaped -= len(self.text)
            sink(self._take(len(self.text)))
            if self.ended:
                return
            yield

    def read_json(self) -> Wait[str]:
        pieces: list[str] = []
        yield from self.stream_json(pieces.append)
        return "".join(pieces)

    def _take(self, count: int) -> str:
        piece, self.text = self.text[:count], self.text[count:]
        self.taken.append(piece)
        return piece

"""The parts of a parsed reply: text, reasoning, calls and their arguments."""

from typing import Literal, NamedTuple

Kind = Literal["text", "reasoning", "call", "arguments"]


class Part(NamedTuple):
    """A piece of a reply. A `call` holds a tool's name, and its `arguments` parts join to JSON."""

    kind: Kind
    text: str


class Parts:
    """Collects parts. The whitespace that sets reasoning or a call apart is dropped."""

    def __init__(self) -> None:
        self.ready: list[Part] = []
        self._space = ""  # held until more words follow
        self._trims = False

    def text(self, text: str) -> None:
        self._words("text", text)

    def reasoning(self, text: str) -> None:
        self._words("reasoning", text)

    def call(self, name: str) -> None:
        self.end_section()
        self.ready.append(Part("call", name))

    def arguments(self, text: str) -> None:
        if text:
            self.ready.append(Part("arguments", text))

    def end_section(self) -> None:
        self._space, self._trims = "", True

    def end(self) -> None:
        if self._space:
            self.ready.append(Part("text", self._space))

    def _words(self, kind: Kind, text: str) -> None:
        if self._trims:
            text = text.lstrip()
        if words := text.rstrip():
            self.ready.append(Part(kind, self._space + words))
            self._space, self._trims = "", False
        self._space += text[len(words) :]

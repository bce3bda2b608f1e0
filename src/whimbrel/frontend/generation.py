"""The one request type that every API turns into, and its answers as they unfold."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from whimbrel.core.grammar import Grammar
from whimbrel.frontend.processor import Prompt
from whimbrel.frontend.request_state import RequestState
from whimbrel.text.chat import Chat
from whimbrel.text.replies import Part, ReplyParser


@dataclass(frozen=True, kw_only=True)
class Generation:
    source: Chat | Sequence[str | list[int]]
    sampling: Mapping[str, Any]  # fields of SamplingParams; None leaves the model's default
    grammar: Grammar | None = None
    cache_salt: str | None = None
    add_special_tokens: bool = True  # to a plain prompt


@dataclass(eq=False)
class Block:
    """A run of text, a run of reasoning, or one tool call with its arguments as the text."""

    kind: Literal["text", "reasoning", "call"]
    index: int  # among the blocks of its choice
    name: str = ""  # of the tool
    key: str = field(default_factory=lambda: secrets.token_hex(12))  # for ids
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Delta(NamedTuple):
    """What a choice has gained since it was last read."""

    choice: "Choice"
    pieces: list[tuple[Block, str]]  # a call's first piece is empty
    tokens: slice  # of the answer's tokens and logprobs
    is_first: bool
    is_last: bool


class Choice:
    def __init__(self, index: int, prompt: Prompt, answer: RequestState) -> None:
        self.index, self.prompt, self.answer = index, prompt, answer
        self.blocks: list[Block] = []
        self.ended = False  # and read to its end
        self._read = 0  # tokens
        reply = prompt.reply
        self._parser = ReplyParser(reply) if reply and reply.markers else None

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    @property
    def finish_reason(self) -> str | None:
        by_itself = self.answer.finish_reason == "stop" and self.answer.stop_string is None
        return "tool_calls" if by_itself and self.calls else self.answer.finish_reason

    def joined(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def read(self) -> Delta | None:
        answer, start = self.answer, self._read
        last = answer.finish_reason is not None
        if self.ended or not (last or len(answer.tokens) > start):
            return None
        self.ended, self._read = last, len(answer.tokens)
        text = answer.read()
        if self._parser:
            parts = self._parser.feed(text, last=last)
        else:
            parts = [Part("text", text)] if text else []
        if last and not parts and not self.blocks:
            parts = [Part("text", "")]
        return Delta(self, list(map(self._file, parts)), slice(start, self._read), not start, last)

    def _file(self, part: Part) -> tuple[Block, str]:
        kind, text = part
        blocks = self.blocks
        if kind == "call":
            blocks.append(Block(kind, len(blocks), name=text))
            text = ""
        elif kind != "arguments" and (not blocks or blocks[-1].kind != kind):
            blocks.append(Block(kind, len(blocks)))
        blocks[-1].pieces.append(text)
        return blocks[-1], text


class Run:
    """The choices of one request, prompt by prompt."""

    def __init__(self, groups: Sequence[tuple[Prompt, list[RequestState]]], arrival: float) -> None:
        pairs = [(prompt, answer) for prompt, answers in groups for answer in answers]
        self.choices = [Choice(index, *pair) for index, pair in enumerate(pairs)]
        self.arrival = arrival  # from time.perf_counter()
        self.created = int(time.time())
        self.key = secrets.token_hex(12)
        self.open = len(self.choices)
        # A prompt counts once, however many choices it has.
        self._leaders = [answers[0] for _, answers in groups]
        self.prompt_tokens = sum(len(prompt.tokens) for prompt, _ in groups)

    @property
    def cached_tokens(self) -> int:
        return sum(answer.cached_tokens for answer in self._leaders)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.answer.tokens) for choice in self.choices)

    def read(self) -> list[Delta]:
        deltas = []
        for choice in self.choices:
            if delta := choice.read():
                deltas.append(delta)
                self.open -= delta.is_last
        return deltas

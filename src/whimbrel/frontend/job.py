"""A prepared request, and its choices as they grow: text, reasoning and tool calls."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from whimbrel.core.adapters import AdapterWeights
from whimbrel.frontend.processor import Prompt
from whimbrel.frontend.request_state import RequestState
from whimbrel.text.chat import Json
from whimbrel.text.replies import ReplyParser
from whimbrel.text.replies.parts import Kind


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

    def tool_call(self, arguments: str | None = None) -> Json:
        """Return this call in the form of OpenAI's chat API, by default with all its arguments."""
        function = {"name": self.name, "arguments": self.text if arguments is None else arguments}
        return {"id": f"call_{self.key}", "type": "function", "function": function}


class Delta(msgspec.Struct):
    """What a choice has gained since it was last read."""

    choice: "Choice"
    text: str  # as the model wrote it, with the markup of reasoning and calls
    pieces: list[tuple[Block, str]]  # the same, parsed; a call's first piece is empty
    tokens: slice  # of the tokens and logprobs in the choice's state
    is_first: bool
    is_last: bool


class Choice:
    """One answer to one prompt. Reading it parses its new text into `blocks`."""

    def __init__(self, index: int, prompt: Prompt, state: RequestState) -> None:
        self.index, self.prompt, self.state = index, prompt, state
        self.blocks: list[Block] = []
        self._texts: list[str] = []
        self.tokens_read, self.is_read_to_end = 0, False
        reply = prompt.reply
        self._parser = ReplyParser(reply) if reply and reply.needs_parser else None

    @property
    def text(self) -> str:
        """The text that has been read so far, unparsed."""
        return "".join(self._texts)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    @property
    def finish_reason(self) -> str | None:
        by_itself = self.state.finish_reason == "stop" and self.state.stop_string is None
        return "tool_calls" if by_itself and self.calls else self.state.finish_reason

    def joined(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def read(self) -> Delta | None:
        state, start = self.state, self.tokens_read
        last = state.finish_reason is not None
        if self.is_read_to_end or not (last or len(state.tokens) > start):
            return None
        self.tokens_read, self.is_read_to_end = len(state.tokens), last
        self._texts.append(text := state.read())
        if self._parser:
            pieces = [self._add_to_blocks(*part) for part in self._parser.feed(text, last=last)]
        else:
            pieces = [self._add_to_blocks("text", text)] if text else []
        if last and not self.blocks:
            pieces = [self._add_to_blocks("text", "")]
        return Delta(self, text, pieces, slice(start, self.tokens_read), not start, last)

    def _add_to_blocks(self, kind: Kind, text: str) -> tuple[Block, str]:
        blocks = self.blocks
        if kind == "call":
            blocks.append(Block(kind, len(blocks), name=text))
            text = ""
        elif kind != "arguments" and (not blocks or blocks[-1].kind != kind):
            blocks.append(Block(kind, len(blocks)))
        blocks[-1].pieces.append(text)
        return blocks[-1], text


class Job:
    """The choices of one `Generation`, which are submitted, read and cancelled together."""

    def __init__(self, groups: Sequence[tuple[Prompt, list[RequestState]]], arrival: float) -> None:
        self.choices: list[Choice] = []
        self.by_prompt: list[list[Choice]] = []
        for prompt, states in groups:
            numbered = enumerate(states, len(self.choices))
            self.by_prompt.append([Choice(index, prompt, state) for index, state in numbered])
            self.choices += self.by_prompt[-1]
        self.adapters: set[AdapterWeights] = set()  # that its requests name
        self.arrival = arrival  # from time.perf_counter()
        self.created = int(time.time())
        self.key = secrets.token_hex(12)
        self.open = len(self.choices)  # that have not been read to their end
        self.reserved_growth = 0  # bytes, for the answers' tokens that were not priced ahead
        # A prompt counts once, however many choices it has.
        self.prompt_tokens = sum(len(prompt.tokens) for prompt, _ in groups)

    @property
    def cached_tokens(self) -> int:
        return sum(choices[0].state.cached_tokens for choices in self.by_prompt)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.state.tokens) for choice in self.choices)

    def read(self) -> list[Delta]:
        """Return a delta for each choice that has grown. While it runs, use its handle."""
        deltas = []
        for choice in self.choices:
            if delta := choice.read():
                deltas.append(delta)
                self.open -= delta.is_last
        return deltas

"""Parses a streamed reply into reasoning, text and tool calls."""

import json
import re
from dataclasses import dataclass, field

from whimbrel.text.chat import parse_json
from whimbrel.text.replies import harmony
from whimbrel.text.replies.calls import Calls, Functions
from whimbrel.text.replies.dialects import JSON_HEAD, Dialect, Thinking
from whimbrel.text.replies.parts import Part, Parts
from whimbrel.text.replies.reader import Reader, Wait
from whimbrel.text.replies.values import MalformedCall

FORCED_NAME, FORCED_ARGUMENTS = '{"name": ', ', "arguments": '

_PIECE = 1024  # characters: the reader searches and copies all that it holds for each marker
_RECIPIENT = re.compile(re.escape(harmony.RECIPIENT) + r"([^\s<]+)")


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """The formats of reasoning and tool calls that the reply to one prompt may use."""

    thinking: Thinking | None = None
    is_thinking: bool = False  # the prompt ends inside the reasoning
    continues_reasoning: bool = False  # and has its first words
    may_think: bool = False  # nothing in the prompt has turned reasoning off
    has_channels: bool = False  # gpt-oss's format, Harmony
    is_forced_call: bool = False  # a grammar holds the reply to calls in our own form
    dialects: tuple[Dialect, ...] = ()
    wrappers: tuple[str, ...] = ()  # tags around the words, which are dropped
    functions: Functions = field(default_factory=dict)
    parallel_calls: bool = True

    @property
    def has_strict_tools(self) -> bool:
        return any(function.get("strict") for function in self.functions.values())

    @property
    def needs_parser(self) -> bool:
        return bool(self.markers or self.dialects or self.wrappers)

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that the parser must see, even those that are special tokens."""
        markers = [marker for dialect in self.dialects for marker in dialect.markers]
        if self.thinking:
            markers += (self.thinking.opener, self.thinking.closer)
        if self.has_channels:
            markers += (harmony.MESSAGE, *harmony.MESSAGE_ENDS, *harmony.HEADER_MARKERS)
        return tuple(markers)


class ReplyParser:
    """An incremental parser for one reply.

    A call that the model chose to make is emitted once it is whole, valid and to a tool that was
    offered; anything less stays text. A forced call is known to be valid, so it streams.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._reader = Reader()
        self._parts = Parts()
        self._calls = 0
        self._steps = self._channels() if form.has_channels else self._reply()

    @property
    def in_call(self) -> bool:
        """Whether the text so far ends inside a call's name or arguments."""
        return self._reader.in_value

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        for start in range(0, len(text) or 1, _PIECE):
            self._reader.text += text[start : start + _PIECE]
            self._reader.ended = last and start + _PIECE >= len(text)
            next(self._steps, None)
        if last:
            self._parts.end()
        parts, self._parts.ready = self._parts.ready, []
        return parts

    def _reply(self) -> Wait[None]:
        form, reader, parts = self._form, self._reader, self._parts
        if form.thinking and (form.is_thinking or (yield from reader.accept(form.thinking.opener))):
            if not form.is_thinking:
                yield from reader.accept(form.thinking.label)
            if not form.continues_reasoning:
                parts.end_section()
            yield from self._reasoning(form.thinking.closer)
            parts.end_section()
        else:
            parts.text("".join(reader.taken))
        if form.is_forced_call:
            yield from self._forced_calls()
        for dialect in form.dialects:
            if dialect.may_be_bare:
                reader.taken = []
                is_json = yield from reader.peek("{")
                calls = (yield from self._read(dialect)) if is_json else []
                self._emit_calls(calls if self._is_enforced(calls) else [])
        by_opener = {dialect.opener: dialect for dialect in form.dialects}
        while opener := (yield from reader.stream_until(parts.text, *by_opener, *form.wrappers)):
            reader.taken = [opener]
            if opener in form.wrappers and not (
                opener in by_opener and (yield from reader.peek("{"))
            ):
                parts.text("".join(reader.taken[1:]))
                continue
            is_valid = self._emit_calls((yield from self._read(by_opener[opener])))
            if not is_valid and form.has_strict_tools:
                by_opener = {}  # a later opener may lie inside an argument, past the grammar

    def _reasoning(self, closer: str) -> Wait[None]:
        """Read through `closer`. Calls in reasoning are drafts, unless the reply ends with them."""
        reader, form = self._reader, self._form
        by_opener = {} if form.is_forced_call else {it.opener: it for it in form.dialects}
        while True:
            marker = yield from reader.stream_until(self._parts.reasoning, closer, *by_opener)
            if marker is None or marker == closer:
                return
            reader.taken = [marker]
            if calls := (yield from self._last_calls(by_opener[marker], closer)):
                self._emit_calls(calls)
                return
            draft, *rest = "".join(reader.taken).partition(closer)
            self._parts.reasoning(draft)
            reader.text = "".join(rest) + reader.text

    def _last_calls(self, dialect: Dialect, closer: str) -> Wait[Calls]:
        """Read valid calls that nothing but `closer` follows, or else return none."""
        reader, functions = self._reader, self._form.functions
        calls: Calls = []
        while not calls or (yield from reader.accept(dialect.opener)):
            try:
                more = self._checked((yield from dialect.read(reader, functions)))
            except MalformedCall:
                return []
            # No grammar holds in reasoning, so a strict tool's arguments may be wrong there.
            if not more or any(functions[name].get("strict") for name, _ in more):
                return []
            calls += more
        yield from reader.accept(closer)
        yield from reader.read_whitespace()
        return [] if reader.text else calls

    def _read(self, dialect: Dialect) -> Wait[Calls]:
        try:
            calls = yield from dialect.read(self._reader, self._form.functions)
        except MalformedCall:
            return []
        # A value's end after the call shows that the call's own end was part of that value.
        end = dialect.value_end
        is_cut = end and end in (yield from self._reader.look_ahead(dialect.opener))
        return [] if is_cut else calls

    def _is_enforced(self, calls: Calls) -> bool:
        """Whether these bare JSON calls use no strict tool, or were held to its grammar."""
        functions = self._form.functions
        if not any(functions.get(str(name), {}).get("strict") for name, _ in calls):
            return True
        head = JSON_HEAD + re.escape(json.dumps(calls[0][0], ensure_ascii=False))
        return re.match(head, "".join(self._reader.taken).lstrip(" \t\n")) is not None

    def _forced_calls(self) -> Wait[None]:
        while (yield from self._reader.read_until(FORCED_NAME))[1]:
            name, complete = yield from self._reader.read_until(FORCED_ARGUMENTS)
            if complete:
                self._parts.call(str(parse_json(name)))
                yield from self._reader.stream_json(self._parts.arguments)

    def _channels(self) -> Wait[None]:
        reader, parts = self._reader, self._parts
        while True:
            header, complete = yield from reader.read_until(harmony.MESSAGE)
            if not complete:
                if not any(marker in header for marker in harmony.HEADER_MARKERS):
                    parts.text(header)
                return
            reader.taken = []
            if recipient := _RECIPIENT.search(header):
                body, _ = yield from reader.read_until(*harmony.MESSAGE_ENDS)
                reader.taken = [body]
                self._emit_calls([(recipient[1], parse_json(body))])
            elif harmony.ANALYSIS in header:
                parts.end_section()
                yield from reader.stream_until(parts.reasoning, *harmony.MESSAGE_ENDS)
                parts.end_section()
            elif self._form.is_forced_call:
                yield from self._forced_calls()
            else:
                yield from reader.stream_until(parts.text, *harmony.MESSAGE_ENDS)

    def _checked(self, calls: Calls) -> Calls:
        """Return `calls` if each has an object of arguments for an offered tool, or else none."""
        # Some models quote the arguments, as the API does.
        calls = [(name, parse_json(it) if isinstance(it, str) else it) for name, it in calls]
        is_valid = all(
            isinstance(name, str) and name in self._form.functions and isinstance(arguments, dict)
            for name, arguments in calls
        )
        return calls if is_valid else []

    def _emit_calls(self, calls: Calls) -> bool:
        """Pass on `calls`, or the text that they were read from if any of them is invalid."""
        if not (calls := self._checked(calls)):
            self._parts.text("".join(self._reader.taken))
            return False
        for name, arguments in calls:
            if self._form.parallel_calls or not self._calls:
                self._parts.call(name)
                self._parts.arguments(json.dumps(arguments, ensure_ascii=False))
            self._calls += 1
        return True

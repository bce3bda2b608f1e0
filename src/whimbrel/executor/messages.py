"""Messages to and from the engine loop. Between processes, each is MessagePack after its length."""

import operator
from dataclasses import replace
from typing import Any

import msgspec

from whimbrel.core.adapters import AdapterWeights
from whimbrel.core.changes import Change, Status
from whimbrel.core.grammar import Grammar
from whimbrel.core.logs import LogSettings
from whimbrel.core.request import EngineOutput, Limits, MediaSpan, Request, SchedulerStats
from whimbrel.core.settings import Capacity, EngineSettings

_LENGTH_BYTES = 4


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(Message):
    """The first message to a new process: what to load."""

    model: str
    settings: EngineSettings
    logs: LogSettings


class EndTokens(Message):
    """The tokens that may end a matched grammar. It follows `Start`."""

    tokens: list[int]


class Add(Message):
    """New requests that share one grammar, or have none."""

    requests: list[Request]
    grammar: Grammar | None


class Cancel(Message):
    request_ids: list[int]


class ShareAdapter(Message):
    """An adapter for later requests to name. Without weights, it says that none uses it now."""

    digest: bytes
    weights: AdapterWeights | None


class MakeChange(Message):
    """A change, to be made once the requests before it have ended. Later ones wait for it."""

    change: Change


class Changed(Message):
    """The outcome of the oldest `MakeChange` that had none."""

    status: Status


class Ready(Message):
    limits: Limits
    capacity: Capacity
    stats: SchedulerStats


class Report(Message):
    """The outputs of a step, and the scheduler's state after it."""

    outputs: list[EngineOutput]
    stats: SchedulerStats


class Accepted(Message):
    """Says that the grammar of an `Add` has compiled."""

    request_id: int  # of its first request


class Progress(Message):
    """Says that a step is under way, however long it takes."""


class StartFailed(Message):
    reason: str


Command = Start | EndTokens | Add | Cancel | ShareAdapter | MakeChange
Event = Ready | Report | Accepted | Progress | StartFailed | Changed


def pixels_once(requests: list[Request]) -> list[Request]:
    """Leave out the pixels of each image that came before, as in the choices of one prompt."""
    seen: set[bytes] = set()

    def once(span: MediaSpan) -> MediaSpan:
        is_repeat = span.digest in seen
        seen.add(span.digest)
        return replace(span, pixels=b"") if is_repeat else span

    return [replace(it, media=tuple(map(once, it.media))) if it.media else it for it in requests]


def pixels_shared(requests: list[Request]) -> list[Request]:
    """Undo `pixels_once`."""
    pixels: dict[bytes, bytes] = {}

    def full(span: MediaSpan) -> MediaSpan:
        return replace(span, pixels=pixels.setdefault(span.digest, span.pixels))

    return [replace(it, media=tuple(map(full, it.media))) if it.media else it for it in requests]


def pack(message: Message) -> bytes:
    if isinstance(message, Add):
        message = msgspec.structs.replace(message, requests=pixels_once(message.requests))
    data = msgspec.msgpack.encode(message, enc_hook=operator.index)  # a program's NumPy integers
    return len(data).to_bytes(_LENGTH_BYTES) + data


class Unpacker:
    """Splits a byte stream into messages of the union `kinds`."""

    def __init__(self, kinds: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kinds).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Return the messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])) <= len(buffer):
            messages.append(message := self._decode(buffer[_LENGTH_BYTES:end]))
            if isinstance(message, Add):
                message.requests = pixels_shared(message.requests)
            del buffer[:end]
        return messages

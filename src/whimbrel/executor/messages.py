"""Messages to and from the engine loop. Between processes, each is MessagePack after its length."""

from typing import Any

import msgspec

from whimbrel.core.grammar import Grammar
from whimbrel.core.request import EngineOutput, Limits, Request, SchedulerStats
from whimbrel.core.settings import Capacity, EngineSettings

_LENGTH_BYTES = 4


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(Message):
    model: str
    settings: EngineSettings
    log_level: int


class EndTokens(Message):
    """Follows `Start`, once the server has read the tokenizer. A matched grammar allows these."""

    tokens: list[int]


class Add(Message):
    """Requests that share a grammar, or have none. `Accepted` says that a grammar has compiled."""

    requests: list[Request]
    grammar: Grammar | None


class Cancel(Message):
    request_ids: list[int]


class Ready(Message):
    limits: Limits
    capacity: Capacity
    stats: SchedulerStats


class Report(Message):
    outputs: list[EngineOutput]
    stats: SchedulerStats


class Accepted(Message):
    request_id: int  # the first of its `Add`


class StartFailed(Message):
    reason: str


Command = Start | EndTokens | Add | Cancel
Event = Ready | Report | Accepted | StartFailed


def pack(message: Message) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(_LENGTH_BYTES) + data


class Unpacker:
    def __init__(self, kinds: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kinds).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])) <= len(buffer):
            messages.append(self._decode(buffer[_LENGTH_BYTES:end]))
            del buffer[:end]
        return messages

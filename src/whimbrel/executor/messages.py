"""What a server and its engine's process say to each other: MessagePack, each after its length."""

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
    """The choices of one API request. With a grammar, `Compiled` or `Failed` answers it."""

    requests: list[Request]
    grammar: Grammar | None


class Cancel(Message):
    request_ids: list[int]


class Ready(Message):
    limits: Limits
    capacity: Capacity
    load: SchedulerStats


class Report(Message):
    updates: list[EngineOutput]
    load: SchedulerStats


class Compiled(Message):
    request_id: int  # the first of its `Add`


class Failed(Message):
    request_id: int | None  # None if the engine could not start
    reason: str
    field: str | None = None


Command = Start | EndTokens | Add | Cancel
Event = Ready | Report | Compiled | Failed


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

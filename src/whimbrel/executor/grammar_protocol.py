"""The budget of a grammar's process, and its messages to and from the engine loop."""

from whimbrel.core.grammar import Grammar
from whimbrel.executor.messages import Message

CPU_SECONDS = 4.0  # to compile, and for masks that take longer than they earn
MASK_SECONDS = 0.02  # what each mask earns
WALL_SECONDS = 15.0  # for the same, however busy the machine is
MEMORY_BYTES = 2**30  # for all grammars together
OVER_BUDGET = (
    f"it is too costly. Compiling and masking may take {CPU_SECONDS:.0f} s and "
    f"{MASK_SECONDS * 1e3:.0f} ms a token, and all grammars share {MEMORY_BYTES >> 30} GiB"
)

SERIAL_BYTES = 8
FIRST = -(2**62)  # in place of a request id: the mask that all of a grammar's answers start with


class Vocabulary(Message):
    description: str | None  # tokenizer.json
    size: int
    end_tokens: list[int]


class Compile(Message):
    """Asks for the `FIRST` mask."""

    grammar: Grammar


class Advance(Message):
    """Asks for the mask after a token."""

    request_id: int
    token: int


class Release(Message):
    request_id: int


class Mask(Message):
    request_id: int
    allowed: bytes


class Refused(Message):
    """Fails all of a grammar's requests."""

    reason: str
    field: str | None  # set if the request is at fault

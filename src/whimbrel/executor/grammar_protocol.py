"""The budget of a grammar's process, and its messages to and from the engine loop."""

from whimbrel.core.grammar import Grammar
from whimbrel.executor.messages import Message

CPU_SECONDS = 4.0  # to compile, and for masks that take longer than they earn
MASK_SECONDS = 0.02  # what each mask earns
WALL_SECONDS = 10.0  # for the same, however busy the machine is
MEMORY_BYTES = 2**30  # for all grammars together
OVER_BUDGET = (
    f"it is too costly. Compiling and masking may take {CPU_SECONDS:.0f} s and "
    f"{MASK_SECONDS * 1e3:.0f} ms a token, and all grammars share {MEMORY_BYTES >> 30} GiB"
)

SERIAL_BYTES = 8


class Vocabulary(Message):
    description: str | None  # tokenizer.json
    size: int
    end_tokens: list[int]


class Budget(Message):
    """A process's first message: the time that it has in hand, and what each mask earns back."""

    cpu_seconds: float
    wall_seconds: float
    mask_seconds: float


class Compile(Message):
    """Asks for the `FirstMask` of a job, which is a grammar and the requests that follow it."""

    job: int
    grammar: Grammar
    request_ids: list[int]


class Advance(Message):
    """Asks for the mask after more tokens."""

    request_id: int
    tokens: list[int]


class Release(Message):
    request_id: int


class FirstMask(Message):
    job: int
    allowed: bytes


class Mask(Message):
    request_id: int
    allowed: bytes


class Refused(Message):
    """Fails all of a job's requests."""

    job: int
    reason: str
    field: str | None


class NoProcess(Message):
    """Comes in place of any reply, if the system would not start the process."""

    reason: str

"""The base classes of the API adapters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from whimbrel.core.errors import ContextExceeded, RequestError
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.job import Block, Delta, Job
from whimbrel.server.api.fields import SamplingBody
from whimbrel.server.body import Body
from whimbrel.server.errors import ApiError
from whimbrel.server.service import Service
from whimbrel.text.chat import Json

A = TypeVar("A", bound=Body)
B = TypeVar("B", bound=SamplingBody)


class BaseAdapter(ABC, Generic[A]):
    """Turns one request into a job, and the finished job into the API's reply.

    The constructor checks and tokenises the request, but does not submit it.
    """

    body_type: type[A]
    job: Job

    def __init__(self, service: Service, body: A, arrival: float) -> None:
        self.service, self.body = service, body
        self.lora = service.find_adapter(self.body.model)
        self.model = self.body.model if self.lora else service.name  # which replies carry

    @property
    @abstractmethod
    def has_large_reply(self) -> bool:
        """Whether writing the whole reply on the event loop would delay streams."""

    def field_names(self) -> dict[str, str]:
        """Map the front end's field names to this API's, for error messages."""
        return {}

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json:
        """Build the reply without streaming, from one delta for each choice."""


class Adapter(BaseAdapter[B]):
    """Turns one request into a `Generation`, and its deltas into the API's reply or events."""

    stream_type: ClassVar[bytes] = b"text/event-stream; charset=utf-8"

    def __init__(self, service: Service, body: B, arrival: float) -> None:
        super().__init__(service, body, arrival)
        try:
            generation = self.generation()
            if self.lora:
                generation = replace(generation, adapters=[self.lora] * len(generation.prompts))
            self.job = service.prepare(generation, arrival)
        except RequestError as error:
            _rename_fields(error, self.field_names())
            if isinstance(error, ContextExceeded):
                error.args = (self.overflow_message(error),)
            raise

    @property
    def repeats_prompt(self) -> bool:
        """Whether the reply has something for each token of the prompt."""
        return self.job.choices[0].state.request.params.prompt_logprobs is not None

    @property
    def few_tokens(self) -> int:
        """How many tokens of the reply the event loop can write without delaying other streams."""
        params = self.job.choices[0].state.request.params
        return 4096 if params.logprobs is None and params.prompt_logprobs is None else 256

    @property
    def has_large_reply(self) -> bool:
        prompts = (
            sum(len(it.prompt.tokens) for it in self.job.choices) if self.repeats_prompt else 0
        )
        return prompts + self.job.completion_tokens > self.few_tokens

    def overflow_message(self, error: ContextExceeded) -> str:
        """This API's words for a prompt that is too long. Clients compact when they see them."""
        return f"This model's maximum context length is {error.context} tokens: {error}"

    @abstractmethod
    def generation(self) -> Generation: ...

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[bytes]: ...

    def keep_alive(self) -> bytes:
        """What a stream sends while it has no news.

        By default it is a comment, since load testers take any chunk for a token.
        """
        return b":\n\n"

    def last_events(self) -> bytes:
        return b""

    @abstractmethod
    def error_event(self, error: ApiError) -> bytes: ...


class BlockAdapter(Adapter[B]):
    """An adapter for an API that streams one choice as blocks that open, grow and close."""

    _open: Block | None = None

    def events(self, delta: Delta) -> Iterator[bytes]:
        if delta.is_first:
            yield from self.begin()
        for block, text in delta.pieces:
            if block is not self._open:
                if self._open:
                    yield from self.close_block(self._open)
                self._open = block
                yield from self.open_block(block)
            if text:
                yield self.grow_block(block, text)
        if delta.is_last and self._open:
            yield from self.close_block(self._open)

    @abstractmethod
    def begin(self) -> Iterator[bytes]: ...

    @abstractmethod
    def open_block(self, block: Block) -> Iterator[bytes]: ...

    @abstractmethod
    def grow_block(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def close_block(self, block: Block) -> Iterator[bytes]: ...


def _rename_fields(error: RequestError, names: dict[str, str]) -> None:
    message = str(error)
    for ours, theirs in names.items():
        if ours != "prompt":  # in a message, that is a word and not a name
            message = message.replace(f"{ours} ", f"{theirs} ")
    error.args, error.field = (message,), names.get(error.field or "", error.field)


def data_event(value: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), data_event({"type": kind, **fields}))

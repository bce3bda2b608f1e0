"""The base of OpenAI's completions and chat adapters, whose replies are lists of choices."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, TypeVar

from whimbrel.frontend.job import Delta
from whimbrel.server.api.adapter import Adapter, data_event
from whimbrel.server.api.fields import OpenAIBody
from whimbrel.server.errors import ApiError
from whimbrel.text.chat import Json

B = TypeVar("B", bound=OpenAIBody)

_DONE = b"data: [DONE]\n\n"
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class ChoicesAdapter(Adapter[B]):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    @abstractmethod
    def content(self, delta: Delta, *, streamed: bool) -> Json:
        """Return the fields of a choice that differ between the two routes."""

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._choice(delta, streamed=False) for delta in deltas]
        return self._reply(self.whole_object, choices) | {"usage": self._usage()}

    def events(self, delta: Delta) -> Iterator[bytes]:
        chunk = self._reply(self.chunk_object, [self._choice(delta, streamed=True)])
        if (options := self.body.stream_options) and options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        yield data_event(chunk)

    def last_events(self) -> bytes:
        if (options := self.body.stream_options) and options.include_usage:
            return data_event(self._reply(self.chunk_object, []) | {"usage": self._usage()}) + _DONE
        return _DONE

    def error_event(self, error: ApiError) -> bytes:
        return data_event(error.shaped_for("/v1/completions")) + _DONE

    def token_bytes(self, token: int) -> bytes:
        processor = self.service.processor
        return (
            processor.tokenizer.pieces[token] if processor.has_tokenizer else b"token_id:%d" % token
        )

    def _choice(self, delta: Delta, *, streamed: bool) -> Json:
        choice = self.content(delta, streamed=streamed)
        choice["index"] = delta.choice.index
        choice["finish_reason"] = delta.choice.finish_reason if delta.is_last else None
        if self.body.return_token_ids:
            choice["token_ids"] = delta.choice.state.tokens[delta.tokens]
        return choice

    def _reply(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id_prefix + self.job.key,
            "object": kind,
            "created": self.job.created,
            "model": self.service.name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        job = self.job
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.completion_tokens,
            "total_tokens": job.prompt_tokens + job.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
        }


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB

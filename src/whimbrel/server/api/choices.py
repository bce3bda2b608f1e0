"""The base of OpenAI's completions and chat adapters, whose replies are lists of choices."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, TypeVar

from whimbrel.core.errors import RequestError
from whimbrel.core.request import TokenLogprobs
from whimbrel.frontend.job import Choice, Delta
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
        chunk = self.chunk(delta)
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
        if self.body.return_tokens_as_token_ids or not processor.has_tokenizer:
            return b"token_id:%d" % token
        return processor.tokenizer.pieces[token]

    @property
    def repeats_prompt(self) -> bool:
        return self.body.return_token_ids or super().repeats_prompt

    def prompt_token_ids(self, delta: Delta) -> Json:
        """vLLM's `prompt_token_ids` field, if it was asked for. A stream sends it first."""
        is_wanted = self.body.return_token_ids and delta.is_first
        return {"prompt_token_ids": delta.choice.prompt.tokens} if is_wanted else {}

    def chunk(self, delta: Delta) -> Json:
        return self._reply(self.chunk_object, [self._choice(delta, streamed=True)])

    def wanted_prompt_logprobs(self) -> int | None:
        if self.body.stream and self.body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs is not sent in a stream", "prompt_logprobs")
        return self.body.prompt_logprobs

    def prompt_logprobs(self, choice: Choice) -> Json:
        """vLLM's `prompt_logprobs` field, if it was asked for. The first token has none."""
        if (count := self.body.prompt_logprobs) is None:
            return {}
        rows = [self._by_token(scored, count) for scored in choice.state.prompt_logprobs]
        return {"prompt_logprobs": [None, *rows]}

    def _by_token(self, scored: TokenLogprobs, count: int) -> Json:
        ranked = [(*pair, rank) for rank, pair in enumerate(scored.top[:count], 1)]
        return {
            str(token): {
                "logprob": finite(logprob),
                "rank": rank,
                "decoded_token": self.token_bytes(token).decode(errors="replace"),
            }
            for token, logprob, rank in [(scored.token, scored.logprob, scored.rank), *ranked]
        }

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
            "model": self.model,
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

"""The adapters for Ollama's chat, generate and embed. A stream is one JSON object a line."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from whimbrel.core.errors import RequestError
from whimbrel.core.memory import reserve
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.job import Block, Delta
from whimbrel.frontend.pooling import Embedding
from whimbrel.server.api.adapter import Adapter
from whimbrel.server.api.choices import finite
from whimbrel.server.api.ollama.request import (
    AnswerBody,
    Message,
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaGenerateBody,
    openai_messages,
)
from whimbrel.server.api.pooling import NUMBER_BYTES, PoolingAdapter
from whimbrel.server.errors import ApiError
from whimbrel.server.service import Service
from whimbrel.text.chat import Chat, Json, parse_json

B = TypeVar("B", bound=AnswerBody)


class Answer(Adapter[B]):
    """What chat and generate have in common."""

    stream_type = b"application/x-ndjson"

    def __init__(self, service: Service, body: B, arrival: float) -> None:
        self._loading_seconds = time.perf_counter() - arrival
        self._calls_sent = 0
        super().__init__(service, body, arrival)

    @abstractmethod
    def prompt(self) -> Chat | str: ...

    @staticmethod
    @abstractmethod
    def content(text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        """Return the fields of a reply that differ between the two routes."""

    @classmethod
    def without_job(cls, name: str, reason: str) -> Json:
        """The reply to an empty request, which only loads or unloads the model."""
        return _stamp(name) | cls.content() | {"done": True, "done_reason": reason}

    def field_names(self) -> dict[str, str]:
        return {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}

    def generation(self) -> Generation:
        body = self.body
        if body.think and "thinking" not in self.service.frontend.card.capabilities:
            raise RequestError(f"{self.model!r} does not support thinking", "think")
        sampling = body.sampling(logprobs=body.top_logprobs if body.logprobs else None)
        return Generation(
            prompts=[self.prompt()],
            sampling=sampling | body.read_options().sampling(self.service.processor.defaults),
            max_tokens_is_ceiling=True,
            grammar=body.grammar(),
            cache_salt=body.cache_salt,
            suffix=getattr(body, "suffix", ""),
        )

    def whole(self, deltas: list[Delta]) -> Json:
        return self._part(deltas[0]) | self._ending()

    def events(self, delta: Delta) -> Iterator[bytes]:
        if delta.pieces or self.body.logprobs:
            yield _line(self._part(delta))

    def keep_alive(self) -> bytes:
        return _line(self._empty_part())

    def last_events(self) -> bytes:
        return _line(self._empty_part() | self._ending())

    def error_event(self, error: ApiError) -> bytes:
        return _line(error.shaped_for("/api/"))

    def _empty_part(self) -> Json:
        return _stamp(self.model) | self.content() | {"done": False}

    def _part(self, delta: Delta) -> Json:
        text, thinking = (
            "".join(piece for block, piece in delta.pieces if block.kind == kind)
            for kind in ("text", "reasoning")
        )
        calls = self._new_calls(delta.choice.calls)
        part = _stamp(self.model) | self.content(text, thinking, calls) | {"done": False}
        if self.body.logprobs:
            part["logprobs"] = [
                self._entry(each.token, each.logprob)
                | {"top_logprobs": [self._entry(*pair) for pair in each.top]}
                for each in delta.choice.state.logprobs[delta.tokens]
            ]
        return part

    def _new_calls(self, blocks: list[Block]) -> list[Json]:
        """The calls that have become whole, since Ollama sends each in one piece."""
        calls = []
        for block in blocks[self._calls_sent :]:
            if not isinstance(arguments := parse_json(block.text), dict):
                break
            function = {"index": self._calls_sent, "name": block.name, "arguments": arguments}
            calls.append({"id": f"call_{block.key}", "function": function})
            self._calls_sent += 1
        return calls

    def _entry(self, token: int, logprob: float) -> Json:
        data = self.service.processor.tokenizer.pieces[token]
        text = data.decode(errors="replace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}

    def _ending(self) -> Json:
        job, state = self.job, self.job.choices[0].state
        return {
            "done": True,
            "done_reason": state.finish_reason,
            **_durations(
                total=time.perf_counter() - job.arrival,
                load=self._loading_seconds,
                prompt_eval=state.prefill_seconds,
                eval=state.finished_time - state.first_token_time,
            ),
            "prompt_eval_count": job.prompt_tokens,
            "eval_count": job.completion_tokens,
        }


class OllamaChat(Answer[OllamaChatBody]):
    body_type = OllamaChatBody

    def prompt(self) -> Chat:
        body, last = self.body, self.body.messages[-1]
        return Chat(
            messages=openai_messages(body.messages),
            tools=[tool | {"type": tool.get("type") or "function"} for tool in body.tools or ()],
            continue_final_message=last.role.lower() == "assistant" and not last.tool_calls,
            variables=body.variables(),
            may_reshape=True,
        )

    @staticmethod
    def content(text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        more = _given(thinking=thinking, tool_calls=calls)
        return {"message": {"role": "assistant", "content": text, **more}}


class OllamaGenerate(Answer[OllamaGenerateBody]):
    body_type = OllamaGenerateBody

    def prompt(self) -> Chat | str:
        body = self.body
        if body.raw or body.suffix or not self.service.processor.template:
            for field in _given(system=body.system, images=body.images):
                message = f"{field} needs a chat template, and neither raw nor suffix"
                raise RequestError(message, field)
            return body.prompt
        system = [Message("system", body.system)] if body.system else []
        messages = [*system, Message("user", body.prompt, images=body.images)]
        return Chat(
            messages=openai_messages(messages), variables=body.variables(), may_reshape=True
        )

    @staticmethod
    def content(text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        return {"response": text, **_given(thinking=thinking)}


class OllamaEmbed(PoolingAdapter[OllamaEmbedBody]):
    body_type = OllamaEmbedBody

    def __init__(self, service: Service, body: OllamaEmbedBody, arrival: float) -> None:
        self._loading_seconds = time.perf_counter() - arrival
        super().__init__(service, body, arrival)
        self.job.normalizes = True  # as Ollama does, whatever the model
        numbers = len(self.job.choices) * self.job.dimensions
        reserve(numbers * NUMBER_BYTES["float"], "its embeddings", "input")

    @classmethod
    def without_job(cls, name: str, reason: str) -> Json:
        """The reply to an empty request, which only loads or unloads the model."""
        return {"model": name, "embeddings": []}

    def request(self) -> Embedding:
        body = self.body
        if body.truncate and body.truncate_prompt_tokens is None:
            body.truncate_prompt_tokens = -1
        inputs = [body.input] if isinstance(body.input, str) else body.input
        return Embedding(inputs=inputs, dimensions=body.dimensions or None)

    def whole(self, deltas: list[Delta]) -> Json:
        job = self.job
        return {
            "model": self.model,
            "embeddings": job.vectors().tolist(),
            **_durations(total=time.perf_counter() - job.arrival, load=self._loading_seconds),
            "prompt_eval_count": job.prompt_tokens,
        }


def _stamp(name: str | None) -> Json:
    return {"model": name, "created_at": datetime.now(UTC)}


def _durations(**seconds: float) -> Json:
    """Nanoseconds, and never 0, since clients divide by them."""
    return {f"{name}_duration": max(int(each * 1e9), 1) for name, each in seconds.items()}


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _line(value: Json) -> bytes:
    return msgspec.json.encode(value) + b"\n"

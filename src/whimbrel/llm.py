"""The Python interface."""

import gc
import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from whimbrel.core.errors import RequestError, SettingsError
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.executor.starting import AnyEngine
from whimbrel.frontend.frontend import Frontend
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.job import Job
from whimbrel.frontend.results import RequestOutput, collect
from whimbrel.frontend.thread_client import ThreadClient
from whimbrel.media.transcript import Transcript
from whimbrel.text.chat import Chat

PromptLike = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model loaded in this process.

    `model` is a Hugging Face name, a checkpoint folder or a GGUF file. `chat_template`, Jinja
    source or its path, replaces the model's own. The other keywords are the engine's flags.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        chat_template: str | os.PathLike[str] | None = None,
        **flags: Any,
    ) -> None:
        known = [field.name for field in fields(EngineSettings)]
        if unknown := sorted(flags.keys() - known):
            raise SettingsError(f"there is no flag {unknown[0]}; there are {', '.join(known)}")
        self._client = ThreadClient(os.fspath(model), EngineSettings(**flags))
        self._frontend = Frontend(self._client, chat_template)
        weakref.finalize(self, self._frontend.close)  # when it is collected, or Python exits

    @property
    def max_model_len(self) -> int:
        """The context limit: the tokens that a prompt and its answer may have together."""
        return self._client.limits.context

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that the model sets, with their values."""
        return dict(self._frontend.processor.defaults)

    def default_params(self, **changes: Any) -> SamplingParams:
        """Return the sampling settings that the model's authors recommend, with `changes`."""
        return self._frontend.default_params(**changes)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._frontend.processor.tokenizer.encode(text, special=add_special_tokens)

    def generate(
        self, prompts: PromptLike | Sequence[PromptLike], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continue texts or lists of token ids, as one batch. The results are in their order."""
        several: Any = [prompts] if _is_one_prompt(prompts) else prompts
        params = self.default_params() if sampling_params is None else sampling_params
        return self._run(self._prepare([_unwrapped(prompt) for prompt in several], params))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        tools: Sequence[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them, through the chat template."""
        if not _is_list(messages):
            raise RequestError(f"messages must be a list, not {messages!r:.40}", "messages")
        several: Any = messages if messages and _is_list(messages[0]) else [messages]
        chat = partial(
            Chat,
            tools=tools or (),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs or {},
        )
        if sampling_params is None:
            sampling_params = self.default_params(max_tokens=None)
        return self._run(self._prepare([chat(messages=each) for each in several], sampling_params))

    def stream(
        self, prompt: PromptLike | Messages, sampling_params: SamplingParams | None = None
    ) -> Generator[str, None, RequestOutput]:
        """Yield the answer to one prompt or conversation in pieces, and return its result."""
        params = sampling_params or self.default_params(max_tokens=None)
        given: Any = prompt
        given = _unwrapped(given) if _is_one_prompt(given) else Chat(messages=given)
        job = self._prepare([given], [params])
        if len(job.choices) > 1:
            raise RequestError("stream gives one answer, so n must be 1", "n")
        return self._stream(job)

    def transcribe(
        self,
        audio: bytes | str | os.PathLike[str],
        *,
        language: str | None = None,
        prompt: str | None = None,
        temperature: float = 0.0,
    ) -> Transcript:
        """Transcribe a sound or video file, given as a path or bytes, with a Whisper model."""
        try:
            data = audio if isinstance(audio, bytes) else Path(audio).read_bytes()
        except OSError as error:
            raise RequestError(f"cannot read {error.filename}: {error.strerror}", "file") from error
        transcript, jobs = self._frontend.prepare_transcription(
            data, language=language, prompt=prompt, temperature=temperature
        )
        for job in jobs:
            self._finish(job)
        return transcript

    def close(self) -> None:
        """Free the weights, the cache and the threads. Calling it again does nothing."""
        self._frontend.close()
        gc.collect()  # recordings refer back to their runner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _engine(self) -> AnyEngine:
        """The engine, for benchmarks and tests to inspect once it has seen all earlier calls."""
        with self._client.paused() as engine:
            return engine

    def _prepare(self, prompts: list[Any], params: Any) -> Job:
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(each)} sampling_params")
        for own in each:
            if not isinstance(own, SamplingParams):
                raise RequestError(f"sampling_params must be SamplingParams, not {own!r:.40}")
        return self._frontend.prepare(Generation(prompts=prompts, params=each))

    def _finish(self, job: Job) -> None:
        try:  # not `with`, since Ctrl-C may come before `submit` returns the handle
            self._frontend.submit(job).wait()
        finally:
            self._client.cancel(job)

    def _run(self, job: Job) -> list[RequestOutput]:
        self._finish(job)
        return collect(self._frontend.processor, job)

    def _stream(self, job: Job) -> Generator[str, None, RequestOutput]:
        try:
            for deltas in self._frontend.submit(job):
                yield from (delta.text for delta in deltas if delta.text)
        finally:
            self._client.cancel(job)
        return collect(self._frontend.processor, job)[0]


def _is_list(given: object) -> bool:
    return isinstance(given, Sequence) and not isinstance(given, str)


def _is_one_prompt(given: Any) -> bool:
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__getitem__"):
        return True
    return len(given) > 0 and isinstance(given[0], Integral)


def _unwrapped(given: Any) -> Any:
    """The text or ids in one of vLLM's `TextPrompt` and `TokensPrompt`. Others stay as they are."""
    if not isinstance(given, Mapping):
        return given
    if given.keys() not in ({"prompt_token_ids"}, {"prompt"}):
        message = "a prompt given as a dict needs one key: prompt or prompt_token_ids"
        raise RequestError(message, "prompt")
    return _unwrapped(*given.values())

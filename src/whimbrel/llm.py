"""The Python interface."""

import gc
import os
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import RequestError, SettingsError, WhimbrelError
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.constraints import Constraint
from whimbrel.executor.starting import AnyEngine, start_engine
from whimbrel.frontend.driver import Driver
from whimbrel.frontend.processor import InputProcessor, Prompt
from whimbrel.frontend.request_state import RequestState
from whimbrel.frontend.results import RequestOutput, collect
from whimbrel.frontend.transcriber import Transcriber
from whimbrel.media.transcript import Transcript
from whimbrel.models import find_model
from whimbrel.text.chat import Chat

if TYPE_CHECKING:
    from whimbrel.engine.grammars import GrammarCompiler, GrammarConstraint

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
        *,
        chat_template: str | os.PathLike[str] | None = None,
        **flags: Any,
    ) -> None:
        known = [field.name for field in fields(EngineSettings)]
        if unknown := sorted(flags.keys() - known):
            raise SettingsError(f"there is no flag {unknown[0]}; there are {', '.join(known)}")
        settings = EngineSettings(**flags)
        checkpoint = open_checkpoint(os.fspath(model), settings.load_format, find_model)
        self._processor = InputProcessor(checkpoint, chat_template)
        self._transcriber = Transcriber(checkpoint, self._processor)
        engine = start_engine(os.fspath(model), checkpoint, settings)
        self._open_driver: Driver | None = Driver(engine)

    @property
    def max_model_len(self) -> int:
        """The tokens that a prompt and its answer may have together."""
        return self._engine.limits.context

    def default_params(self, **changes: Any) -> SamplingParams:
        """The sampling settings that the model's authors recommend, with `changes`."""
        return SamplingParams(**self._processor.defaults | changes)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._processor.tokenizer.encode(text, special=add_special_tokens)

    def generate(
        self, prompts: PromptLike | Sequence[PromptLike], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continue texts or lists of token ids, all together. One result each, in their order."""
        arrival = time.perf_counter()
        several: Any = [prompts] if _is_one_prompt(prompts) else prompts
        params = self.default_params() if sampling_params is None else sampling_params
        return self._run([self._prompt(prompt) for prompt in several], params, arrival)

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
        arrival = time.perf_counter()
        if not isinstance(messages, Sequence) or isinstance(messages, str):
            raise RequestError(f"messages must be a list, not {messages!r:.40}", "messages")
        several: Any = messages if messages and isinstance(messages[0], list) else [messages]
        chat = partial(
            Chat,
            tools=tools or (),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs or {},
        )
        prompts = [
            self._processor.chat(chat(messages=each), self.max_model_len) for each in several
        ]
        if sampling_params is None:
            sampling_params = self.default_params(max_tokens=None)
        return self._run(prompts, sampling_params, arrival)

    def stream(
        self, prompt: PromptLike | Messages, sampling_params: SamplingParams | None = None
    ) -> Generator[str, None, RequestOutput]:
        """Yield the answer to one prompt or conversation in pieces, and return its result."""
        arrival = time.perf_counter()
        params = sampling_params or self.default_params(max_tokens=None)
        given: Any = prompt
        if _is_one_prompt(given):
            prepared = self._prompt(given)
        else:
            prepared = self._processor.chat(Chat(messages=given), self.max_model_len)
        answer, *others = self._answers(prepared, params)
        if others:
            raise RequestError("stream gives one answer, so n must be 1", "n")
        return self._stream(prepared, answer, arrival)

    def transcribe(
        self,
        audio: bytes | str | os.PathLike[str],
        *,
        language: str | None = None,
        prompt: str | None = None,
        temperature: float = 0.0,
    ) -> Transcript:
        """What is said in a sound or video file, or in its bytes. For Whisper models."""
        try:
            data = audio if isinstance(audio, bytes) else Path(audio).read_bytes()
        except OSError as error:
            raise RequestError(f"cannot read {error.filename}: {error.strerror}", "file") from error
        transcript, groups = self._transcriber.start(
            data, self._engine.limits, language=language, prompt=prompt, temperature=temperature
        )
        for group in groups:
            self._finish([answer for _, answer in group])
        return transcript

    def close(self) -> None:
        """Free the weights, the cache and the threads. Calling it again does nothing."""
        if self._open_driver is not None:
            self._engine.close()
            self._open_driver = None
            gc.collect()  # recordings refer back to their runner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _driver(self) -> Driver:
        if self._open_driver is None:
            raise WhimbrelError("this LLM has been closed")
        return self._open_driver

    @property
    def _engine(self) -> AnyEngine:
        return self._driver.engine

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        from whimbrel.engine.grammars import GrammarCompiler

        return GrammarCompiler(
            self._processor, self._engine.limits.vocab_size, self._processor.end_tokens
        )

    def _prompt(self, given: PromptLike) -> Prompt:
        if isinstance(given, Mapping):  # vLLM's TokensPrompt and TextPrompt
            if given.keys() not in ({"prompt_token_ids"}, {"prompt"}):
                message = "a prompt given as a dict needs one key: prompt or prompt_token_ids"
                raise RequestError(message, "prompt")
            return self._prompt(*given.values())
        return self._processor.prompt(given, self.max_model_len)

    def _answers(self, prompt: Prompt, params: SamplingParams) -> list[RequestState]:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be SamplingParams, not {params!r:.40}")
        self._engine.limits.check(prompt.tokens, params)
        return self._processor.answers(prompt, params)

    def _run(self, prompts: list[Prompt], params: Any, arrival: float) -> list[RequestOutput]:
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(each)} sampling_params")
        groups = list(map(self._answers, prompts, each))
        constraints: dict[RequestState, GrammarConstraint] = {}
        for prompt, own, group in zip(prompts, each, groups, strict=True):
            if grammar := prompt.stopping_at(own).grammar:  # of strict tools
                constraints.update(zip(group, self._grammars.compile(grammar, own.n), strict=True))
        self._finish([answer for group in groups for answer in group], constraints)
        for constraint in constraints.values():
            constraint.check()
        pairs = zip(prompts, groups, strict=True)
        return [collect(self._processor, prompt, group, arrival) for prompt, group in pairs]

    def _finish(
        self,
        answers: list[RequestState],
        constraints: Mapping[RequestState, Constraint] | None = None,
    ) -> None:
        with self._driver.running(answers, constraints):
            for answer in answers:
                self._driver.step_until(partial(_has_ended, answer))

    def _stream(
        self, prompt: Prompt, answer: RequestState, arrival: float
    ) -> Generator[str, None, RequestOutput]:
        pieces: list[str] = []
        seen, ended = 0, False
        with self._driver.running([answer]):
            while not ended:
                self._driver.step_until(partial(_has_grown, answer, seen))
                seen, ended = len(answer.tokens), _has_ended(answer)
                if piece := self._driver.read(answer):
                    pieces.append(piece)
                    yield piece
        result = collect(self._processor, prompt, [answer], arrival)
        result.outputs[0].text = "".join(pieces)
        return result


def _is_one_prompt(given: Any) -> bool:
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__getitem__"):
        return True
    return len(given) > 0 and isinstance(given[0], Integral)


def _has_ended(answer: RequestState) -> bool:
    return answer.finished_time > 0


def _has_grown(answer: RequestState, seen: int) -> bool:
    return len(answer.tokens) > seen or _has_ended(answer)

"""The Python interface."""

import gc
import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

from whimbrel.core.aliases import flag_of, translate
from whimbrel.core.errors import RequestError, SettingsError, naming_prompt
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.executor.starting import AnyEngine
from whimbrel.frontend import changing
from whimbrel.frontend.adapters import LoraLike
from whimbrel.frontend.frontend import Frontend
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.images import ImagePrompt
from whimbrel.frontend.job import Job
from whimbrel.frontend.model_tokenizer import ModelTokenizer
from whimbrel.frontend.pooling import Embedding, PoolingJob, Scoring
from whimbrel.frontend.pooling_results import (
    EmbeddingRequestOutput,
    ScoringRequestOutput,
    collect_embeddings,
    collect_scores,
)
from whimbrel.frontend.results import RequestOutput, collect
from whimbrel.frontend.thread_client import ThreadClient
from whimbrel.media.transcript import Transcript
from whimbrel.text.chat import Chat, split_conversations
from whimbrel.text.template import given_templates

logger = logging.getLogger(__name__)

_SERVER_KEYWORDS = ("log_level", "log_requests", "served_model_name")

PromptLike = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any]]


class BaseLLM:
    """A model loaded in this process, with all that `LLM` and `AsyncLLM` share.

    `model` is a Hugging Face name, a checkpoint folder or a GGUF file. `chat_template`, Jinja
    source or its path, replaces the model's own. The other keywords are the engine's flags,
    under our names or vLLM's.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        chat_template: str | os.PathLike[str] | None = None,
        **flags: Any,
    ) -> None:
        self._client = ThreadClient(os.fspath(model), _engine_settings(flags))
        self._frontend = Frontend(self._client, chat_template)
        self._changer = changing.Changer(self._client)
        weakref.finalize(self, self._frontend.close)  # when it is collected, or Python exits

    @property
    def max_model_len(self) -> int:
        """The context limit: the tokens that a prompt and its answer may have together."""
        return self._client.limits.context

    @property
    def vocab_size(self) -> int:
        """The number of token ids that the model predicts."""
        return self._client.limits.vocab_size

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that the model sets, with their values."""
        return dict(self._frontend.processor.defaults)

    def default_params(self, **changes: Any) -> SamplingParams:
        """Return the sampling settings that the model's authors recommend, with `changes`."""
        return self._frontend.default_params(**changes)

    def get_default_sampling_params(self) -> SamplingParams:
        return self.default_params()

    def get_tokenizer(self) -> ModelTokenizer:
        return ModelTokenizer(self._frontend.processor)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._frontend.processor.tokenizer.encode(text, special=add_special_tokens)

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

    def _prepare(self, prompts: list[Any], params: Any, lora_request: Any = None) -> Job:
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(each)} sampling_params")
        for own in each:
            if not isinstance(own, SamplingParams):
                raise RequestError(f"sampling_params must be SamplingParams, not {own!r:.40}")
        adapters = self._frontend.adapters.resolve(lora_request, len(prompts))
        generation = Generation(
            prompts=prompts, params=each, max_tokens_is_ceiling=True, adapters=adapters
        )
        return self._frontend.prepare(generation)

    def _prepare_one(
        self, given: Any, params: SamplingParams | None, lora_request: LoraLike
    ) -> Job:
        """Prepare one prompt or conversation, whose answer by default has no limit of its own."""
        prompt = _unwrapped(given) if _is_one_prompt(given) else Chat(messages=given)
        return self._prepare(
            [prompt], [params or self.default_params(max_tokens=None)], lora_request
        )


class LLM(BaseLLM):
    """A model loaded in this process, whose calls block. It takes the arguments of `BaseLLM`."""

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoraLike | Sequence[LoraLike] = None,
    ) -> list[RequestOutput]:
        """Continue texts or lists of token ids, as one batch. The results are in their order."""
        several: Any = [prompts] if _is_one_prompt(prompts) else prompts
        params = self.default_params() if sampling_params is None else sampling_params
        return self._run(
            self._prepare(_all_unwrapped(several), params, lora_request),
            use_tqdm,
        )

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoraLike | Sequence[LoraLike] = None,
        chat_template: str | os.PathLike[str] | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them, through the chat template."""
        chat = partial(
            Chat,
            tools=tools or (),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs or {},
            templates=given_templates(chat_template) if chat_template else None,
        )
        if sampling_params is None:
            sampling_params = self.default_params(max_tokens=None)
        chats = [chat(messages=each) for each in split_conversations(messages)]
        return self._run(self._prepare(chats, sampling_params, lora_request), use_tqdm)

    def stream(
        self,
        prompt: PromptLike | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoraLike = None,
    ) -> Generator[str, None, RequestOutput]:
        """Yield the answer to one prompt or conversation in pieces, and return its result."""
        job = self._prepare_one(prompt, sampling_params, lora_request)
        if len(job.choices) > 1:
            raise RequestError("stream gives one answer, so n must be 1", "n")
        return self._stream(job)

    def embed(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """Embed texts or lists of token ids, as one batch. The results are in their order."""
        several: Any = [prompts] if _is_one_prompt(prompts) else prompts
        request = Embedding(
            inputs=_all_unwrapped(several),
            dimensions=dimensions,
            prompt_name=prompt_name,
            truncate_prompt_tokens=truncate_prompt_tokens,
        )
        return collect_embeddings(self._pool(request, use_tqdm))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[ScoringRequestOutput]:
        """Score one query against each document, or two lists pair by pair."""
        request = Scoring(
            queries=queries,
            documents=documents,
            instruction=instruction,
            truncate_prompt_tokens=truncate_prompt_tokens,
        )
        return collect_scores(self._pool(request, use_tqdm))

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

    def update_weights(self, source: changing.WeightSource) -> None:
        """Replace all or some weights, from a folder or from pairs of a name and a tensor.

        Requests that have started end with the old weights, and later ones wait for the new.
        """
        self._changer.update(source)

    def sleep(self, level: int = 1) -> None:
        """Free the cache, and move the weights off a GPU or, at level 2, drop them."""
        self._changer.make(changing.sleep_at(level))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take the memory back: for `weights`, for the `kv_cache`, or by default for both."""
        self._changer.make(changing.wake_up(tags))

    def is_sleeping(self) -> bool:
        return self._client.status.is_sleeping

    def reset_prefix_cache(self) -> bool:
        """Keep later requests from reusing what is cached now. It always succeeds."""
        self._frontend.reset_prefix_cache()
        return True

    def _finish(self, job: Job, report: Callable[[int], object] | None = None) -> None:
        try:  # not `with`, since Ctrl-C may come before `submit` returns the handle
            self._frontend.submit(job).wait(report)
        finally:
            self._client.cancel(job)

    def _pool(self, request: Embedding | Scoring, use_tqdm: bool) -> PoolingJob:
        job = self._frontend.prepare_pooling(request)
        shown = use_tqdm and job.choices
        with _progress_bar(len(job.choices), "texts") if shown else nullcontext() as report:
            self._finish(job, report)
        return job

    def _run(self, job: Job, use_tqdm: bool) -> list[RequestOutput]:
        bar = _progress_bar(len(job.choices)) if use_tqdm and job.choices else nullcontext()
        with bar as report:
            self._finish(job, report)
        return collect(self._frontend.processor, job)

    def _stream(self, job: Job) -> Generator[str, None, RequestOutput]:
        try:
            for deltas in self._frontend.submit(job):
                yield from (delta.text for delta in deltas if delta.text)
        finally:
            self._client.cancel(job)
        return collect(self._frontend.processor, job)[0]


def _engine_settings(given: Mapping[str, Any]) -> EngineSettings:
    """Translate keywords into settings, and log a line for each that is not needed."""
    flags, notes = translate(given)
    for name in _SERVER_KEYWORDS:
        if flags.pop(name, None) is not None:
            notes.append(f"{flag_of(name)} is not needed: it is a setting of the server")
    known = [field.name for field in fields(EngineSettings)]
    if unknown := sorted(flags.keys() - known):
        raise SettingsError(f"there is no flag {unknown[0]}; there are {', '.join(known)}")
    if flags.get("role"):
        raise SettingsError("role is for whimbrel serve")
    for note in notes:
        logger.warning("%s", note)
    return EngineSettings(**flags)


@contextmanager
def _progress_bar(total: int, unit: str = "answers") -> Iterator[Callable[[int], object]]:
    """Show on stderr how many answers are done. It starts no thread, and leaves stdout alone."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, force_jupyter=False),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(unit, total=total)
        yield lambda done: bar.update(task, completed=done, refresh=True)
        bar.update(task, completed=total)


def _is_one_prompt(given: Any) -> bool:
    if isinstance(given, str | bytes | Mapping) or not hasattr(given, "__getitem__"):
        return True
    return len(given) > 0 and isinstance(given[0], Integral)


def _all_unwrapped(prompts: Sequence[Any]) -> list[Any]:
    unwrapped = []
    for index, prompt in enumerate(prompts):
        with naming_prompt(index, len(prompts)):
            unwrapped.append(_unwrapped(prompt))
    return unwrapped


def _unwrapped(given: Any) -> Any:
    """The text or ids in one of vLLM's `TextPrompt` and `TokensPrompt`. Others stay as they are."""
    if not isinstance(given, Mapping):
        return given
    if "multi_modal_data" in given:
        rest = {key: value for key, value in given.items() if key != "multi_modal_data"}
        return ImagePrompt.of(_unwrapped(rest), given["multi_modal_data"] or {})
    if given.keys() not in ({"prompt_token_ids"}, {"prompt"}):
        message = "a prompt given as a dict needs one key: prompt or prompt_token_ids"
        raise RequestError(message, "prompt")
    return _unwrapped(*given.values())

"""The front end that `LLM`, the server and the commands share."""

import logging
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from whimbrel.core.errors import naming_prompt
from whimbrel.core.grammar import Grammar
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend.adapters import AdapterRegistry
from whimbrel.frontend.card import ModelCard
from whimbrel.frontend.client import EngineClient
from whimbrel.frontend.generation import AnyPrompt, Generation
from whimbrel.frontend.handle import Handle
from whimbrel.frontend.images import ImagePrompt
from whimbrel.frontend.job import Job
from whimbrel.frontend.pooling import Embedding, PoolingJob, Scoring, open_pooling
from whimbrel.frontend.pricing import reserve_prompt
from whimbrel.frontend.processor import InputProcessor, Prompt
from whimbrel.frontend.transcriber import Transcriber
from whimbrel.loader.support import open_model
from whimbrel.media.transcript import Transcript
from whimbrel.text.chat import Chat
from whimbrel.text.grammar import grammar_of_kind

logger = logging.getLogger(__name__)


class Frontend:
    """Prepares requests for one model, and submits them to its engine. It knows nothing of HTTP.

    The constructor starts `client`, and returns once the model has loaded.
    """

    def __init__(
        self, client: EngineClient, chat_template: str | os.PathLike[str] | None = None
    ) -> None:
        self.client, started = client, time.perf_counter()
        self._cache_epoch = ""  # a part of every cache salt
        # Before the launch, so that only one process downloads.
        checkpoint = open_model(client.model, client.settings)
        self.adapters = AdapterRegistry(client, checkpoint)
        client.launch()
        try:
            self.processor = InputProcessor(checkpoint, chat_template, client.settings)
            self._transcriber = Transcriber(checkpoint, self.processor)
            self._pooling = open_pooling(checkpoint, self.processor, chat_template)
            logger.info("files and tokenizer: read in %.2f s", time.perf_counter() - started)
            client.start(checkpoint, self.processor)
            tokenizer = self.processor.tokenizer if self.processor.has_tokenizer else None
            self.processor.images.open(checkpoint, tokenizer, client.limits.image_refusal)
            self.adapters.start()
            self.card = ModelCard.of(checkpoint, self.processor, client.limits)
        except BaseException:
            client.close()
            raise

    def default_params(self, **changes: Any) -> SamplingParams:
        return SamplingParams(**self.processor.defaults | changes)

    def prepare(self, request: Generation) -> Job:
        """Apply the template and the defaults, tokenise, and check every limit.

        It starts nothing, and may run on any thread.
        """
        arrival, all_params = time.perf_counter(), request.params
        self.client.check()
        self.client.limits.check_task(pools=False)
        if all_params is None:
            given = {name: value for name, value in request.sampling.items() if value is not None}
            shared = self.default_params(**{"max_tokens": None} | given)
            all_params = [shared] * len(request.prompts)
        groups, salt = [], request.cache_salt
        if self._cache_epoch:
            salt = self._cache_epoch + (salt or "")
        adapters = request.adapters or [None] * len(request.prompts)
        rows = zip(request.prompts, all_params, adapters, strict=True)
        for index, (each, params, adapter) in enumerate(rows):
            with naming_prompt(index, len(request.prompts)):
                prompt = self._prompt(each, request, request.grammar or _grammar_of(params))
                prompt = self.processor.truncated(prompt, params, self.client.limits.context)
                room = self.client.limits.context - len(prompt.tokens)
                if request.max_tokens_is_ceiling and (params.max_tokens or 0) > room:
                    params = replace(params, max_tokens=room if room > 0 else None)
                self.client.limits.check(prompt.tokens, params)
            reserve_prompt(prompt, params, room)
            prompt = self.processor.with_thinking_budget(prompt.stopping_at(params), params)
            states = self.processor.request_states(
                prompt, params, salt, adapter.digest if adapter else None
            )
            groups.append((prompt, states))
        job = Job(groups, arrival)
        job.adapters.update(filter(None, adapters))
        return job

    def prepare_transcription(
        self, data: bytes, **options: Any
    ) -> tuple[Transcript, Iterator[Job]]:
        """Decode a sound file, and return its transcript with the jobs that fill it.

        Run each job to its end before asking for the next. `options` are `Transcriber.start`'s.
        """
        arrival = time.perf_counter()
        self.client.check()
        transcript, groups = self._transcriber.start(data, self.client.limits, **options)

        def jobs() -> Iterator[Job]:
            for group in groups:
                for _, state in group:
                    state.request = replace(state.request, cache_salt=self._cache_epoch or None)
                yield Job([(prompt, [state]) for prompt, state in group], arrival)

        return transcript, jobs()

    def prepare_pooling(self, request: Embedding | Scoring) -> PoolingJob:
        """Tokenise texts to embed or pairs to score, and check every limit. It starts nothing."""
        self.client.check()
        self.client.limits.check_task(pools=True)
        assert self._pooling
        salt = self._cache_epoch + (request.cache_salt or "") or None
        return self._pooling.prepare(request, self.client.limits, salt)

    def submit(self, job: Job) -> Handle:
        return self.adapters.submit(job)

    def reset_prefix_cache(self, epoch: str | None = None) -> None:
        """Keep later requests from reusing what is cached now. Its pages are freed as they age.

        They do reuse what was saved under the same `epoch`, which by default is a new one.
        """
        self._cache_epoch = secrets.token_hex(8) if epoch is None else epoch

    def close(self) -> None:
        self.client.close()

    def _prompt(self, given: AnyPrompt, request: Generation, grammar: Grammar | None) -> Prompt:
        context, borders = self.client.limits.context, self.client.limits.wants_borders
        if isinstance(given, Chat):
            return self.processor.chat(given, context, grammar, find_borders=borders)
        special = request.add_special_tokens
        if isinstance(given, ImagePrompt):
            prompt = self.processor.with_images(given, context, special=special)
        elif request.suffix:
            prompt = self.processor.infill(given, request.suffix, context, special=special)
        else:
            prompt = self.processor.prompt(given, context, special=special)
        return replace(prompt, grammar=grammar)


def _grammar_of(params: SamplingParams) -> Grammar | None:
    params.check()  # its fields may have been assigned since
    if params.structured_outputs is None:
        return None
    ((kind, value),) = params.structured_outputs.given()
    return grammar_of_kind(kind, value, "structured_outputs")

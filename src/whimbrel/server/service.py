"""A served model: its text path, its engine's process and its figures."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.frontend.generation import Generation, Run
from whimbrel.frontend.process import EngineProcess, Job
from whimbrel.frontend.processor import InputProcessor, Prompt
from whimbrel.frontend.transcriber import Transcriber
from whimbrel.models import find_model
from whimbrel.server.errors import ApiError
from whimbrel.server.limits import (
    MAX_BIASES,
    MAX_CHOICES,
    MAX_DECODINGS,
    MAX_OPEN_ANSWERS,
    MAX_TOKENIZED,
)
from whimbrel.server.metrics import Metrics
from whimbrel.text.chat import Chat

logger = logging.getLogger(__name__)


class Service:
    def __init__(
        self,
        names: Sequence[str],
        processor: InputProcessor,
        transcriber: Transcriber,
        engine: EngineProcess,
    ) -> None:
        self.names = names  # that requests may use
        self.name = names[0]  # that replies carry
        self.processor, self.transcriber, self.engine = processor, transcriber, engine
        self.metrics = Metrics(engine)
        self.decoding_sound = asyncio.Semaphore(MAX_DECODINGS)
        self.counting_limit = max(engine.limits.context, MAX_TOKENIZED)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"the model {name!r:.100} is not served here; {self.name!r} is"
            raise ApiError(404, message, "model", "model_not_found")

    def prepare(self, generation: Generation, arrival: float) -> Run:
        """Tokenise and check everything, so that the engine has nothing left to refuse."""
        limits = self.engine.limits
        given = {name: value for name, value in generation.sampling.items() if value is not None}
        params = SamplingParams(**{"max_tokens": None, **self.processor.defaults, **given})
        _check_size(1 if isinstance(generation.source, Chat) else len(generation.source), params)
        groups = []
        for prompt in self._prompts(generation):
            limits.check(prompt.tokens, params)
            prompt = prompt.stopping_at(params)
            groups.append((prompt, self.processor.answers(prompt, params, generation.cache_salt)))
        return Run(groups, arrival)

    @contextmanager
    def running(self, run: Run, *, streamed: bool) -> Iterator[Job]:
        """The engine works on `run` within this block, and never after it."""
        if self.engine.open_answers + len(run.choices) > MAX_OPEN_ANSWERS:
            message = f"the queue is full, with {MAX_OPEN_ANSWERS} answers open: try again later"
            raise ApiError(429, message)
        answers = [choice.answer for choice in run.choices]
        job = Job(answers, run.choices[0].prompt.grammar, eager=streamed)
        self.engine.add(job)
        try:
            yield job
        finally:
            self.engine.cancel(job)
            self.metrics.observe(run)

    def _prompts(self, generation: Generation) -> Iterator[Prompt]:
        source, context = generation.source, self.engine.limits.context
        if isinstance(source, Chat):
            yield self.processor.chat(source, context, generation.grammar)
            return
        for given in source:
            prompt = self.processor.prompt(given, context, special=generation.add_special_tokens)
            yield replace(prompt, grammar=generation.grammar)


def _check_size(prompts: int, params: SamplingParams) -> None:
    if (choices := prompts * params.n) > MAX_CHOICES:
        message = f"{prompts} prompts with n of {params.n} make more than {MAX_CHOICES} choices"
        raise RequestError(message, "prompt")
    entries = len(params.logit_bias or ()) + len(params.stop_token_ids or ())
    if choices * entries > MAX_BIASES:
        raise RequestError(
            f"logit_bias and stop_token_ids have {entries} entries for each of {choices} choices; "
            f"the limit is {MAX_BIASES} in all",
            "logit_bias" if params.logit_bias else "stop_token_ids",
        )


@contextmanager
def open_service(
    model: str, settings: EngineSettings, names: Sequence[str], chat_template: str | None
) -> Iterator[Service]:
    """Load `model`. Call `service.engine.connect()` from the event loop before any request."""
    started = time.perf_counter()
    # Before the engine starts, so that only one process downloads.
    checkpoint = open_checkpoint(model, settings.load_format, find_model)
    with closing(EngineProcess(model, settings)) as engine:
        processor = InputProcessor(checkpoint, chat_template)
        transcriber = Transcriber(checkpoint, processor)
        logger.info("files and tokenizer: read in %.2f s", time.perf_counter() - started)
        engine.wait_until_ready(processor.end_tokens)
        checkpoint.check_unchanged()  # or this tokenizer could be another model's than the engine's
        plan = engine.capacity
        logger.info(
            "plan: a context of %d tokens, %d requests at once, %d tokens a step",
            *(plan.context, plan.max_num_seqs, plan.step_tokens),
        )
        yield Service(names, processor, transcriber, engine)

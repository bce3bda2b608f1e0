"""A loaded model: its name, its front end, its metrics and the server's own limits."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from whimbrel.core.adapters import AdapterWeights
from whimbrel.core.errors import RequestError, SettingsError
from whimbrel.core.memory import MIB, MemoryBudget
from whimbrel.frontend.frontend import Frontend
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.handle import Handle
from whimbrel.frontend.job import Job
from whimbrel.frontend.process_client import ProcessClient
from whimbrel.server.admission import MemoryQueue, pricing_answers
from whimbrel.server.errors import ApiError
from whimbrel.server.health import Health
from whimbrel.server.limits import (
    MAX_BIASES,
    MAX_CHOICES,
    MAX_OPEN_ANSWERS,
    MAX_PROMPTS,
    MAX_STORED_BYTES,
    MAX_STORED_RESPONSES,
    MAX_TOKENIZED,
    REQUEST_MEMORY_MIB,
)
from whimbrel.server.metrics import Metrics
from whimbrel.server.response_store import ResponseStore

logger = logging.getLogger(__name__)


class Shared:
    """What requests share, whichever model they are for."""

    def __init__(self, memory_mib: int = REQUEST_MEMORY_MIB) -> None:
        self.memory = MemoryBudget(memory_mib * MIB)
        self.memory_queue = MemoryQueue(self.memory)
        self.responses = ResponseStore(MAX_STORED_RESPONSES, MAX_STORED_BYTES)
        self.quick_sounds, self.slow_sounds = asyncio.Lock(), asyncio.Lock()  # being decoded


class Service:
    """One loaded model, as all routes use it, and as `whimbrel batch` does without HTTP."""

    def __init__(
        self,
        names: Sequence[str],
        frontend: Frontend,
        engine: ProcessClient,
        shared: Shared,
        metrics: Metrics,
    ) -> None:
        self.names, self.frontend, self.engine = names, frontend, engine
        self.name = names[0]  # which replies carry
        self.shared, self.metrics = shared, metrics
        self.processor = frontend.processor
        self.health = Health(engine)
        self.counting_limit = max(engine.limits.context, MAX_TOKENIZED)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"the model {name!r:.100} is not served here; {self.name!r} is"
            raise ApiError(404, message, "model", "model_not_found")

    def find_adapter(self, name: str | None) -> AdapterWeights | None:
        """The LoRA adapter that a request's `model` names, or None for the base model."""
        if named := self.frontend.adapters.named.get(name or ""):
            return named.weights
        self.check_model(name)
        return None

    def prepare(self, generation: Generation, arrival: float) -> Job:
        _check_size(generation)
        job = self.frontend.prepare(generation)
        job.arrival = arrival  # reading the body counts too
        return job

    @contextmanager
    def running(self, job: Job) -> Iterator[Handle]:
        """Submit `job` if the queue has room. Leaving the block cancels it, and counts it."""
        if self.engine.open_requests + len(job.choices) > MAX_OPEN_ANSWERS:
            message = f"the queue is full, with {MAX_OPEN_ANSWERS} answers open: try again later"
            raise ApiError(429, message)
        context = self.engine.limits.context
        with self.frontend.submit(job) as handle, pricing_answers(handle, context):
            try:
                yield handle
            finally:
                self.metrics.observe(job)


def _check_size(generation: Generation) -> None:
    prompts, sampling = len(generation.prompts), generation.sampling
    n = sampling.get("n") or 1
    if prompts > MAX_PROMPTS:
        raise RequestError(f"there are {prompts} prompts; the limit is {MAX_PROMPTS}", "prompt")
    if (choices := prompts * n) > MAX_CHOICES:
        message = f"{prompts} prompts with n of {n} make more than {MAX_CHOICES} choices"
        raise RequestError(message, "prompt")
    lists = ("logit_bias", "stop_token_ids", "allowed_token_ids")
    sizes = {name: len(sampling.get(name) or ()) for name in lists}
    sizes["bad_words"] = sum(map(len, sampling.get("bad_words") or ()))  # characters
    if choices * (entries := sum(sizes.values())) > MAX_BIASES:
        given = [name for name, size in sizes.items() if size]
        raise RequestError(
            f"{' and '.join(given)}: {entries} entries for each of {choices} choices; "
            f"the limit is {MAX_BIASES} in all",
            given[0],
        )


@contextmanager
def open_service(
    engine: ProcessClient,
    names: Sequence[str],
    chat_template: str | None,
    shared: Shared,
    metrics: Metrics | None = None,
) -> Iterator[Service]:
    """Load `engine`'s model. Call `engine.connect()` from the event loop before any request."""
    for name in engine.settings.adapter_paths.keys() & names:
        raise SettingsError(f"the adapter {name!r:.80} has the name of the base model")
    metrics = metrics or Metrics(names[0], shared.memory)
    with closing(Frontend(engine, chat_template)) as frontend, metrics.following(engine):
        plan = engine.capacity
        logger.info(
            "plan: a context of %d tokens, %d requests at once, %d tokens a step",
            *(plan.context, plan.max_num_seqs, plan.step_tokens),
        )
        yield Service(names, frontend, engine, shared, metrics)

"""Turns texts to embed, and pairs to score, into a job for the engine."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import msgspec
import numpy as np

from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.sentence_files import PIPELINE, Function, Pipeline
from whimbrel.core.errors import ContextExceeded, RequestError
from whimbrel.core.request import Limits, Pooling, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend.job import Job
from whimbrel.frontend.pricing import reserve_pooled
from whimbrel.frontend.processor import InputProcessor, Prompt
from whimbrel.frontend.request_state import RequestState
from whimbrel.layers.pooling import FUNCTIONS
from whimbrel.models import read_config
from whimbrel.models.pooling.base import PoolingConfig
from whimbrel.ops.tensor import Array
from whimbrel.text.pooling_encoder import Encoded, PairTemplate, PoolingEncoder
from whimbrel.text.template import given_templates, named_templates

_NO_TOKEN = SamplingParams(max_tokens=0)
_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)  # whose logits are the result
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")

_Input = tuple[list[int], Pooling]


@dataclass(kw_only=True)
class _PoolingRequest:
    truncate_prompt_tokens: int | None = None  # or -1, for the model's limit
    cache_salt: str | None = None


@dataclass(kw_only=True)
class Embedding(_PoolingRequest):
    """Texts, or lists of token ids, that each get a vector."""

    inputs: Sequence[str | Iterable[int]]
    dimensions: int | None = None
    prompt_name: str | None = None  # of one of the model's own prefixes for texts


@dataclass(kw_only=True)
class Scoring(_PoolingRequest):
    """One query with many documents, or two lists that are scored pair by pair."""

    queries: str | Sequence[str]
    documents: str | Sequence[str]
    instruction: str | None = None  # in place of the model's own prompt for queries


class PoolingJob(Job):
    """A job with one choice for each input. Read its vectors or scores once it has finished."""

    dimensions: int
    normalizes = False
    queries = 0  # the leading inputs that the others are compared with, for scores by cosine
    activation: Function = "Identity"  # of a score

    def vectors(self) -> Array:
        """Return float32 `[inputs, dimensions]`, cut first and normalised after."""
        size = 4 * self.dimensions
        data = bytearray().join(choice.state.pooled[:size] for choice in self.choices)
        vectors = np.frombuffer(data, np.float32).reshape(-1, self.dimensions)
        if self.normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def scores(self) -> Array:
        """Return float32 `[pairs]`."""
        vectors, count = self.vectors(), self.queries
        if count:
            cosines: Array = (vectors[:count] * vectors[count:]).sum(axis=1)
            return cosines
        logits = vectors[:, 0] - vectors[:, 1:].sum(axis=1)  # of yes, less any of no
        return FUNCTIONS[self.activation](logits)


class PoolingProcessor:
    """A pooling model's tokenizer, prompts and template."""

    def __init__(self, checkpoint: Checkpoint, processor: InputProcessor, template: str) -> None:
        self._processor, self._template_source = processor, template
        self._pipeline = msgspec.convert(checkpoint.config[PIPELINE], Pipeline)
        self._dimensions, self._is_causal = len(self._pipeline.answers), True
        if isinstance(config := read_config(checkpoint.config), PoolingConfig):
            self._dimensions, self._is_causal = config.dimensions, config.is_causal

    def prepare(self, request: Embedding | Scoring, limits: Limits, salt: str | None) -> PoolingJob:
        arrival, queries, pipeline = time.perf_counter(), 0, self._pipeline
        params = _ONE_TOKEN if pipeline.answers else _NO_TOKEN
        room = limits.context - bool(pipeline.answers)
        limit = _Limit(request.truncate_prompt_tokens, min(room, pipeline.max_length or room))
        limits.check_ids("model", pipeline.answers)
        dimensions = self._dimensions
        if isinstance(request, Embedding):
            if pipeline.is_cross_encoder:
                raise RequestError("this model scores pairs, and gives no embeddings", "model")
            dimensions = self._checked_dimensions(request.dimensions)
            inputs = self._texts(request.inputs, self._prefix(request.prompt_name), limit, "input")
        else:
            inputs, queries = self._pairs(request, limit)
            dimensions = self._checked_dimensions(None) if queries else dimensions
        groups = []
        for tokens, pooling in inputs:
            limits.check_ids("input", tokens)
            id = next(self._processor.request_ids)
            state = RequestState(Request(id, tokens, params, salt, pooling=pooling), None)
            groups.append((Prompt(tokens), [state]))
        job = PoolingJob(groups, arrival)
        job.dimensions, job.queries = dimensions, queries
        job.normalizes = pipeline.normalize or queries > 0
        if pipeline.is_cross_encoder:
            job.activation = pipeline.activation
        return job

    @cached_property
    def _encoder(self) -> PoolingEncoder:
        return PoolingEncoder(self._processor.tokenizer, lower_case=self._pipeline.lower_case)

    @cached_property
    def _template(self) -> PairTemplate:
        processor = self._processor
        return PairTemplate(processor.tokenizer, self._template_source, processor.special_tokens)

    def _checked_dimensions(self, asked: int | None) -> int:
        if asked is not None and not (_is_integer(asked) and 0 < asked <= self._dimensions):
            message = f"dimensions is {asked!r:.40}, but must be from 1 to {self._dimensions}"
            raise RequestError(message, "dimensions")
        return asked or min(self._pipeline.truncate_dim or self._dimensions, self._dimensions)

    def _prefix(self, name: str | None) -> str:
        prompts = self._pipeline.prompts
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            message = f"prompt_name {name!r:.40} is not one of this model's prompts: {known}"
            raise RequestError(message, "prompt_name")
        return prompts.get(name or self._pipeline.default_prompt_name or "") or ""

    def _role_prefix(self, *names: str) -> str:
        return self._prefix(next((name for name in names if name in self._pipeline.prompts), None))

    def _texts(
        self, given: Sequence[Any], prefix: str, limit: "_Limit", field: str
    ) -> list[_Input]:
        texts = [
            self._shortened(prefix + each, limit, f"{field}[{index}]")
            for index, each in enumerate(given)
            if isinstance(each, str)
        ]
        encoded, pooling = (
            self._encoder.encode(texts, limit.cut_at) if texts else iter(()),
            Pooling(),
        )
        if texts and prefix and not self._pipeline.include_prompt:
            pooling = Pooling(start=self._encoder.prefix_length(prefix))
        inputs = []
        for index, each in enumerate(given):
            if isinstance(each, str):
                tokens, own = next(encoded).tokens, pooling
            else:
                tokens, own = self._processor.prompt(each, limit.context).tokens, Pooling()
                del tokens[limit.cut_at or len(tokens) :]
            limit.check(len(tokens), own.start, field, index)
            reserve_pooled(len(tokens), self._dimensions, field)
            inputs.append((tokens, own))
        return inputs

    def _pairs(self, request: Scoring, limit: "_Limit") -> tuple[list[_Input], int]:
        """Return the inputs that score the pairs, and how many of them are lone queries."""
        queries = _strings(request.queries, "queries")
        documents = _strings(request.documents, "documents")
        if len(queries) not in (1, len(documents)):
            message = f"there are {len(queries)} queries for {len(documents)} documents"
            raise RequestError(f"{message}: give one, or one for each", "queries")
        instruction = request.instruction
        if not isinstance(instruction, str | None):
            raise RequestError("instruction must be a string", "instruction")
        if not self._pipeline.is_cross_encoder:
            prefix = self._role_prefix("query") if instruction is None else instruction
            first = self._texts(queries, prefix, limit, "queries")
            second = self._texts(
                documents, self._role_prefix(*_DOCUMENT_PROMPTS), limit, "documents"
            )
            return first + second, len(first)

        prefix = self._prefix(None) if instruction is None else instruction
        prefix = self._shortened(prefix, limit, "instruction")
        queries, documents = (
            [self._shortened(text, limit, f"{field}[{index}]") for index, text in enumerate(texts)]
            for field, texts in (("queries", queries), ("documents", documents))
        )
        pairs = list(
            zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=True)
        )
        encoded: Iterable[Encoded]
        if self._is_causal:
            encoded = (self._template.encode(pair, prefix, limit.cut_at) for pair in pairs)
        else:
            encoded = self._encoder.encode(((prefix + a, b) for a, b in pairs), limit.cut_at)
        inputs = []
        for index, (tokens, second_start) in enumerate(encoded):
            limit.check(len(tokens), 0, "documents", index, " with its query")
            reserve_pooled(len(tokens), self._dimensions, "documents")
            inputs.append((tokens, Pooling(0, second_start, self._pipeline.answers)))
        return inputs, 0

    def _shortened(self, text: str, limit: "_Limit", name: str) -> str:
        """Check a text, and drop what lies far past the limit, at a cost that does not grow."""
        field = name.partition("[")[0]
        try:
            text.encode()
        except UnicodeEncodeError as error:
            message = f"{name} is not valid Unicode at character {error.start}"
            raise RequestError(message, field) from None
        short = self._encoder.shortened(text, limit.context)
        if len(short) < len(text) and limit.cut_at is None:
            raise limit.exceeded(f"{name} is far", field)
        return short


class _Limit:
    """The model's limit on an input's tokens, and where the request wants longer ones cut."""

    def __init__(self, asked: int | None, context: int) -> None:
        self.context, self.cut_at = context, context if asked == -1 else asked
        if asked is not None and not (_is_integer(asked) and (asked == -1 or 0 < asked <= context)):
            raise RequestError(
                f"truncate_prompt_tokens is {asked!r:.40}, but must be from 1 to {context}, or -1",
                "truncate_prompt_tokens",
            )

    def check(self, tokens: int, skipped: int, field: str, index: int, note: str = "") -> None:
        if tokens <= skipped:
            raise RequestError(f"{field}[{index}] has no tokens to pool", field)
        if tokens > self.context:
            raise self.exceeded(
                f"{field}[{index}] has {tokens} tokens{note}, which is", field, tokens
            )

    def exceeded(self, subject: str, field: str, tokens: int | None = None) -> ContextExceeded:
        message = (
            f"{subject} past this model's limit of {self.context} tokens: shorten it, or set "
            "truncate_prompt_tokens to -1"
        )
        return ContextExceeded(message, field, self.context, tokens)


def open_pooling(
    checkpoint: Checkpoint, processor: InputProcessor, chat_template: str | os.PathLike[str] | None
) -> PoolingProcessor | None:
    """Return the processor of a model that embeds or scores, or `None` for any other."""
    if PIPELINE not in checkpoint.config:
        return None
    own = checkpoint.tokenizer_config().get("chat_template")
    templates = given_templates(chat_template) if chat_template else named_templates(own)
    return PoolingProcessor(checkpoint, processor, templates.get("default", ""))


def _strings(given: Any, field: str) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{field} must be a string or a list of strings", field)
    return texts


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)

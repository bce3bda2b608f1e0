"""Compares an engine's logprobs with those of the exact float32 path, for `whimbrel check`.

Every request is the start of one of a few passages, and is made to continue with that passage's
tokens. So the exact path, which is slow, reads each passage only once.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import GenerationError, SettingsError
from whimbrel.core.request import Request, TokenLogprobs, TokenMask
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.executor.starting import AnyEngine, start_engine
from whimbrel.frontend.processor import InputProcessor
from whimbrel.models import find_model
from whimbrel.ops.tensor import Array

_STREAMS = (2, 8, 16, 24, 60, 100, 256)
_SHORTEST, _LONGEST = 8, 100  # of the prompts in a batch
_PROMPTS = (12, 24, 60, 100, 200, 1030)  # the lengths of those that run alone
_ANSWER = 24  # tokens; enough for the last prompt of a batch to join the first before it ends
_TOPICS = ("execmodel", "exceptions", "objects", "comparisons")  # of Python's own manual

_ids = itertools.count()


class Passage(NamedTuple):
    tokens: list[int]
    logprobs: Array  # [len(tokens) − 1]: of each token but the first, on the exact path


class Difference(NamedTuple):
    """The absolute differences of one batch's logprobs. They are infinite if a request failed."""

    streams: int
    shortest: int  # prompt, in tokens
    longest: int
    worst: float
    mean: float


def score_passages(model: str, checkpoint: Checkpoint, settings: EngineSettings) -> list[Passage]:
    """Runs on the CPU in float32. Weights are rounded as `settings` say, and nothing else is."""
    config = find_model(checkpoint.config).Config.read(checkpoint.config)
    context = min(settings.max_model_len or config.context, config.context, _PROMPTS[-1] + _ANSWER)
    exact = EngineSettings(
        device="cpu",
        dtype="float32",
        quantization=settings.quantization,
        load_format=settings.load_format,
        threads=settings.threads,
        max_model_len=context,
        max_num_seqs=1,
    )
    processor, passages = InputProcessor(checkpoint), list[Passage]()
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    with closing(start_engine(model, checkpoint, exact)) as engine:
        for topic in _TOPICS:
            length = min(context, _LONGEST + _ANSWER) if passages else context
            tokens = _tokens(processor, topic, length, config.vocab_size)
            (logprobs,) = _logprobs(engine, [Request(next(_ids), tokens, params)])
            passages.append(Passage(tokens, logprobs))
    return passages


def compare(engine: AnyEngine, passages: Sequence[Passage]) -> Iterator[Difference]:
    """Runs single prompts and then batches, up to the sizes that `engine` takes."""
    room = min(engine.limits.context, len(passages[0].tokens)) - _ANSWER
    if room < _SHORTEST:
        raise SettingsError(f"the check needs a context of {_SHORTEST + _ANSWER} tokens")
    for length in sorted({min(length, room) for length in _PROMPTS}):
        yield _compare_batch(engine, passages, [length])
    for streams in sorted(
        {min(streams, engine.capacity.max_num_seqs) for streams in _STREAMS} - {1}
    ):
        lengths = np.linspace(_SHORTEST, min(_LONGEST, room), streams, dtype=int)
        yield _compare_batch(engine, passages, lengths.tolist())


def _compare_batch(
    engine: AnyEngine, passages: Sequence[Passage], lengths: list[int]
) -> Difference:
    params = SamplingParams(max_tokens=_ANSWER, ignore_eos=True, logprobs=0)
    if len(lengths) == 1:
        params.prompt_logprobs = 0
    requests, expected = [], []
    for length, passage in zip(lengths, itertools.cycle(passages)):
        prompt, answer = passage.tokens[:length], passage.tokens[length : length + _ANSWER]
        script = tuple(TokenMask([token], only=True) for token in answer)
        id = next(_ids)
        requests.append(Request(id, prompt, params, cache_salt=str(id), script=script))
        first = 0 if len(lengths) == 1 else length - 1
        expected.append(passage.logprobs[first : length + _ANSWER - 1])
    try:
        errors = np.abs(np.concatenate(_logprobs(engine, requests)) - np.concatenate(expected))
    except GenerationError:
        errors = np.array([np.inf])
    return Difference(len(lengths), lengths[0], lengths[-1], errors.max(), errors.mean())


def _logprobs(engine: AnyEngine, requests: Sequence[Request]) -> list[Array]:
    """For each request, the logprobs that it asked for: its prompt's and then its answer's."""
    scores: dict[int, list[TokenLogprobs]] = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    error = None
    while engine.busy:
        for update in engine.step():
            scores[update.request_id] += update.prompt_logprobs + update.logprobs
            error = error or update.error
    if error:
        raise GenerationError(error)
    return [np.array([score.logprob for score in each]) for each in scores.values()]


def _tokens(processor: InputProcessor, topic: str, length: int, vocab_size: int) -> list[int]:
    """English prose, or random ids for a model that has no tokenizer."""
    if not processor.has_tokenizer:
        return random.Random(topic).choices(range(vocab_size), k=length)
    tokens = processor.tokenizer.encode(" ".join(topics[topic].split()), special=True)
    return list(itertools.islice(itertools.cycle(tokens), length))

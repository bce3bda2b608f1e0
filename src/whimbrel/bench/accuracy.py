"""Compares an engine's logprobs with those of the exact float32 path, for `whimbrel check`.

Nearly every request is the start of one of a few passages, and is made to continue with that
passage's tokens. So the exact path, which is slow, reads each passage only once.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from whimbrel.checkpoint import Checkpoint, Source, open_checkpoint
from whimbrel.core.errors import GenerationError, SettingsError
from whimbrel.core.request import Request, TokenLogprobs, TokenMask
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.executor.starting import AnyEngine, start_engine
from whimbrel.frontend.processor import InputProcessor
from whimbrel.models import read_config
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
    greedy: bool  # whether the engine chose the tokens


def default_tolerance(checkpoint: Checkpoint, settings: EngineSettings) -> float:
    """The largest difference that rounding explains. Quantised products round their inputs too."""
    if settings.kv_cache_dtype == "fp8":
        return 2.0
    if settings.dtype == "float32":
        return 0.02
    return 2.0 if settings.quantization or checkpoint.is_quantized else 1.0


def start_exact(model: str, settings: EngineSettings) -> AnyEngine:
    """An engine on the CPU in float32. It rounds weights as `settings` say, and nothing else."""
    checkpoint = open_checkpoint(model, settings.load_format, source=Source.of(settings))
    config = read_config(checkpoint.config)
    context = min(settings.max_model_len or config.context, config.context, _PROMPTS[-1] + _ANSWER)
    exact = EngineSettings(
        device="cpu",
        dtype="float32",
        quantization=settings.quantization,
        calibrate=settings.calibrate,
        weight_cache=False,
        load_format=settings.load_format,
        threads=settings.threads,
        max_model_len=context,
        max_num_seqs=1,
    )
    return start_engine(model, checkpoint, exact)


def compare(engine: AnyEngine, exact: AnyEngine, checkpoint: Checkpoint) -> Iterator[Difference]:
    """Run single prompts, batches up to the size that `engine` takes, and last a greedy batch."""
    room = min(engine.limits.context, exact.limits.context) - _ANSWER
    if room < _SHORTEST:
        raise SettingsError(f"the check needs a context of {_SHORTEST + _ANSWER} tokens")
    processor, passages = InputProcessor(checkpoint), list[Passage]()
    for topic in _TOPICS:
        length = (min(room, _LONGEST) if passages else room) + _ANSWER
        tokens = _tokens(processor, topic, length, exact.limits.vocab_size)
        passages.append(Passage(tokens, _score(exact, tokens)))

    def spread(streams: int) -> list[int]:
        return [int(length) for length in np.linspace(_SHORTEST, min(_LONGEST, room), streams)]

    most = engine.capacity.max_num_seqs
    for length in sorted({min(length, room) for length in _PROMPTS}):
        yield _compare_batch(engine, passages, [length])
    for streams in sorted({min(streams, most) for streams in _STREAMS} - {1}):
        yield _compare_batch(engine, passages, spread(streams))
    yield _compare_greedy(engine, exact, passages, spread(min(len(passages), most)))


def _compare_batch(
    engine: AnyEngine, passages: Sequence[Passage], lengths: list[int]
) -> Difference:
    params = SamplingParams(max_tokens=_ANSWER, ignore_eos=True, logprobs=0)
    if len(lengths) == 1:
        params.prompt_logprobs = 0
    requests, expected = [], []
    for length, passage in zip(lengths, itertools.cycle(passages)):
        prompt, answer = passage.tokens[:length], passage.tokens[length : length + _ANSWER]
        masks = tuple(TokenMask([token], only=True) for token in answer)
        id = next(_ids)
        requests.append(Request(id, prompt, params, cache_salt=str(id), mask_schedule=masks))
        first = 0 if len(lengths) == 1 else length - 1
        expected.append(passage.logprobs[first : length + _ANSWER - 1])
    try:
        scores = [score.logprob for each in _logprobs(engine, requests) for score in each]
    except GenerationError:
        return _difference(lengths, [np.inf])
    return _difference(lengths, np.abs(scores - np.concatenate(expected)))


def _compare_greedy(
    engine: AnyEngine, exact: AnyEngine, passages: Sequence[Passage], lengths: list[int]
) -> Difference:
    """Let the engine choose, which runs its sampler and lets it overlap its steps.

    A token that is not the engine's own likeliest adds its distance from that one.
    """
    params = SamplingParams(max_tokens=_ANSWER, temperature=0, ignore_eos=True, logprobs=1)
    prompts = [passage.tokens[:length] for length, passage in zip(lengths, passages, strict=False)]
    try:
        answers = _logprobs(engine, [Request(next(_ids), prompt, params) for prompt in prompts])
    except GenerationError:
        return _difference(lengths, [np.inf], greedy=True)
    errors = []
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = _score(exact, prompt + [score.token for score in answer])[len(prompt) - 1 :]
        for score, logprob in zip(answer, expected, strict=True):
            errors.append(abs(score.logprob - logprob) + (score.top[0][1] - score.logprob))
    return _difference(lengths, errors, greedy=True)


def _difference(lengths: list[int], errors: ArrayLike, *, greedy: bool = False) -> Difference:
    errors = np.asarray(errors)
    return Difference(len(lengths), lengths[0], lengths[-1], errors.max(), errors.mean(), greedy)


def _score(exact: AnyEngine, tokens: list[int]) -> Array:
    """The logprob of each token but the first."""
    request = Request(next(_ids), tokens, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return np.array([score.logprob for score in _logprobs(exact, [request])[0]])


def _logprobs(engine: AnyEngine, requests: Sequence[Request]) -> list[list[TokenLogprobs]]:
    """For each request, the logprobs that it asked for: its prompt's and then its answer's."""
    scores: dict[int, list[TokenLogprobs]] = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    error = None
    while engine.busy:
        for update in engine.step():
            scores[update.request_id] += [*update.prompt_logprobs, *update.logprobs]
            error = error or update.error
    if error:
        raise GenerationError(error)
    return list(scores.values())


def _tokens(processor: InputProcessor, topic: str, length: int, vocab_size: int) -> list[int]:
    """English prose, or random ids for a model whose tokenizer is missing or cannot write it."""
    text = " ".join(topics[topic].split())
    tokens = processor.tokenizer.encode(text, special=True) if processor.has_tokenizer else []
    if not tokens:
        return random.Random(topic).choices(range(vocab_size), k=length)
    return list(itertools.islice(itertools.cycle(tokens), length))

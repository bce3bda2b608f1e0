"""Drives an engine with token ids."""

import itertools
import random
from dataclasses import dataclass, field

import numpy as np

from whimbrel.checkpoint import Source, open_checkpoint
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.executor.starting import start_engine

_ids = itertools.count()


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    cached_tokens: int = field(default=0, compare=False)

    def take(self, update):
        self.tokens += update.tokens
        self.logprobs += update.logprobs
        self.prompt_logprobs += update.prompt_logprobs
        self.finish_reason, self.cached_tokens = update.finish_reason, update.cached_tokens


def open_engine(model, **flags):
    settings = EngineSettings(**flags)
    checkpoint = open_checkpoint(str(model), settings.load_format, source=Source.of(settings))
    return start_engine(str(model), checkpoint, settings)


def random_prompt(length, seed=0, vocab=200):
    return random.Random(seed).choices(range(vocab), k=length)


def run(engine, prompts, masks=(), **params):
    """Answer `prompts` together."""
    answers = {}
    for prompt in prompts:
        request = Request(next(_ids), prompt, SamplingParams(**params), mask_schedule=masks)
        engine.add(request)
        answers[request.id] = Answer()
    while engine.busy:
        for update in engine.step():
            answers[update.request_id].take(update)
    return list(answers.values())


def run_and_cancel_some(engine, prompts, **params):
    """Answer `prompts` together. Returns the answers, and the indices of those cut short."""
    rng, answers, cancelled = random.Random(0), [Answer() for _ in prompts], set()
    for id, prompt in enumerate(prompts):
        engine.add(Request(id, prompt, SamplingParams(**params)))
    while engine.busy:
        for output in engine.step():
            answers[output.request_id].take(output)
            if output.request_id % 5 == 4 and rng.random() < 0.05:
                engine.cancel(output.request_id)
                cancelled.add(output.request_id)
    return answers, cancelled


def assert_same_answers(answers, expected, tolerance=1e-3):
    """The same tokens, with logprobs that differ only by rounding."""

    def logprobs(answer):
        rows = answer.prompt_logprobs + answer.logprobs
        return [value for row in rows for value in (row.logprob, *dict(row.top).values())]

    for answer, wanted in zip(answers, expected, strict=True):
        assert answer.tokens == wanted.tokens
        np.testing.assert_allclose(logprobs(answer), logprobs(wanted), rtol=0, atol=tolerance)


def assert_matches(prompt, answer, expected, tolerance=1e-3):
    """Every logprob in `answer` is that of `expected`, the oracle's for prompt and answer."""
    rows = list(enumerate(answer.prompt_logprobs))
    rows += enumerate(answer.logprobs, len(prompt) - 1)
    assert rows
    tokens = prompt + answer.tokens
    for row, scored in rows:
        assert scored.token == tokens[row + 1]
        ids, values = zip((scored.token, scored.logprob), *scored.top, strict=True)
        np.testing.assert_allclose(values, expected[row, list(ids)], rtol=0, atol=tolerance)


def assert_engine_matches(engine, oracle, lengths=(75, 9), tolerance=1e-3):
    """Compare with `oracle(tokens) -> logprobs`, on cold prompts and then on a cache hit."""
    prompts = [random_prompt(length, seed) for seed, length in enumerate(lengths)]
    params = {"max_tokens": 6, "seed": 1, "logprobs": 4, "ignore_eos": True}
    cold = run(engine, prompts, prompt_logprobs=2, **params)
    warm = run(engine, prompts, **params)
    assert warm[0].cached_tokens > 0
    for prompt, answer in zip(prompts * 2, cold + warm, strict=True):
        assert_matches(prompt, answer, oracle(prompt + answer.tokens), tolerance)

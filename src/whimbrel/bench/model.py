"""Times a model through `LLM.generate`: sampling included, on prompts that were never cached."""

import random
import time
from dataclasses import dataclass

from whimbrel.bench.limits import speed_limits
from whimbrel.core.errors import SettingsError
from whimbrel.core.sampling import SamplingParams
from whimbrel.llm import LLM


@dataclass(frozen=True)
class Figure:
    work: str
    tokens_per_second: float
    limit: float | None  # what the weights alone would allow on this machine, where that is known
    accept_length: float | None = None  # tokens for each verification, if there was speculation


class Timer:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._random = random.Random()

    def prefill(self, tokens: int, streams: int = 1) -> float:
        """Prompt tokens per second, up to and including the first token of the answer."""
        prompts = self._prompts(streams, tokens)
        start = time.perf_counter()
        self._llm.generate(prompts, _params(1), use_tqdm=False)
        return streams * tokens / (time.perf_counter() - start)

    def decode(self, streams: int, prompt: int, steps: int) -> float:
        """Tokens per second after the first, from the moment the first stream has one.

        Prompts that do not fit in one step are still being read then, which counts against it.
        """
        results = self._llm.generate(
            self._prompts(streams, prompt), _params(1 + steps), use_tqdm=False
        )
        start = min(result.metrics.first_token_time for result in results)
        return streams * steps / (max(result.metrics.finished_time for result in results) - start)

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        vocabulary = range(self._llm._engine.limits.vocab_size)
        return [self._random.choices(vocabulary, k=length) for _ in range(count)]


def measure(llm: LLM, runs: int = 3) -> list[Figure]:
    """The best of `runs` for prefill, one stream and many."""
    capacity, timer = llm._engine.capacity, Timer(llm)
    if capacity.context < 64:
        raise SettingsError(f"timing needs a context of 64 tokens, not {capacity.context}")
    tokens, steps = min(512, capacity.context - 1), min(64, capacity.context - 33)
    streams = min(16, capacity.max_num_seqs)
    prompt = min(32, capacity.step_tokens // streams)
    limits = speed_limits(llm)

    def decoding(count: int) -> Figure:
        before = llm._engine.load()
        rate = max(timer.decode(count, prompt, steps) for _ in range(runs))
        after = llm._engine.load()
        checks = after.verified - before.verified
        return Figure(
            f"decode, {count} stream{'s' * (count > 1)}",
            rate,
            limits.tokens_per_second(count, requests=count) if limits else None,
            (after.accepted - before.accepted) / checks if checks else None,
        )

    return [
        Figure(
            f"prefill of {tokens} tokens",
            max(timer.prefill(tokens) for _ in range(runs)),
            limits.tokens_per_second(tokens, requests=1) if limits else None,
        ),
        *map(decoding, sorted({1, streams})),
    ]


def _params(max_tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=max_tokens, temperature=0.8, top_p=0.95, ignore_eos=True)

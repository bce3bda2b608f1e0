"""Times a model through `LLM.generate`: sampling included, on prompts that were never cached."""

import random
import time
from dataclasses import dataclass

from whimbrel.bench.limits import speed_limits
from whimbrel.bench.load import Timing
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

    def prefill(self, tokens: int, streams: int = 1) -> float:
        """Prompt tokens per second, up to and including the first token of the answer."""
        prompts = _prompts(self._llm, streams, tokens)
        start = time.perf_counter()
        self._llm.generate(prompts, _params(1), use_tqdm=False)
        return streams * tokens / (time.perf_counter() - start)

    def decode(self, streams: int, prompt: int, steps: int) -> float:
        """Tokens per second after the first, from the moment the first stream has one.

        Prompts that do not fit in one step are still being read then, which counts against it.
        """
        results = self._llm.generate(
            _prompts(self._llm, streams, prompt), _params(1 + steps), use_tqdm=False
        )
        start = min(result.metrics.first_token_time for result in results)
        return streams * steps / (max(result.metrics.finished_time for result in results) - start)


class ModelTarget:
    """A model in this process as the `Target` of a sweep."""

    def __init__(self, llm: LLM, prompt_tokens: int, max_tokens: int, replicas: int = 1) -> None:
        if prompt_tokens + max_tokens > llm.max_model_len:
            raise SettingsError(
                f"--prompt-tokens {prompt_tokens} and --max-tokens {max_tokens} "
                f"exceed the context of {llm.max_model_len} tokens"
            )
        self._llm, self._replicas = llm, replicas
        self.prompt_tokens, self.max_tokens = prompt_tokens, max_tokens

    def refusal(self, streams: int) -> str | None:
        engine = self._llm._engine
        capacity, share = engine.capacity, -(-streams // self._replicas)
        if share > capacity.max_num_seqs:
            return f"--max-num-seqs is {capacity.max_num_seqs}, and they need {share}"
        # An answer's last token is never cached.
        needed = share * capacity.pages_for(self.prompt_tokens + self.max_tokens - 1)
        if needed > (pages := engine.load().pages_total // self._replicas):
            size = capacity.page_size
            return f"the cache holds {pages * size:,} tokens, and they need {needed * size:,}"
        return None

    def wave(self, streams: int) -> list[Timing]:
        prompts = _prompts(self._llm, streams, self.prompt_tokens)
        timings = []
        for result in self._llm.generate(prompts, _params(self.max_tokens), use_tqdm=False):
            at, tokens = result.metrics, len(result.outputs[0].token_ids)
            timings.append(Timing(at.arrival_time, at.first_token_time, at.finished_time, tokens))
        return timings

    def preemptions(self) -> int:
        return self._llm._engine.load().preemptions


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


def _prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    choices = random.Random().choices
    return [choices(range(llm.vocab_size), k=length) for _ in range(count)]


def _params(max_tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=max_tokens, temperature=0.8, top_p=0.95, ignore_eos=True)

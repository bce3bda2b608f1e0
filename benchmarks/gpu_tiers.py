"""A long prompt whose pages a GPU has evicted to host memory, beside computing it."""

import random
import time
from collections.abc import Iterator
from typing import NamedTuple

from gpu_figures import Figure
from gpu_models import CONFIGS, folder_of
from gpu_reference import WrongResult

from whimbrel import LLM, SamplingParams

DEVICE = "cuda"
_PARAMS = SamplingParams(max_tokens=1, temperature=0, logprobs=5)


class FirstToken(NamedTuple):
    seconds: float
    cached_tokens: int
    logprobs: list[float]


def host_hit(
    bandwidth: float, name: str = "Llama-3.1-8B", tokens: int = 32_000
) -> Iterator[Figure]:
    """The GPU's cache holds one prompt, so each evicts the one before. The host's holds three.

    A hit must give the bits that the prompt gave while it was still on the GPU.
    """
    sizes = {"max_total_tokens": tokens + 64, "host_cache_size": tokens * 3 * 2**17}

    def ask(seed: int) -> FirstToken:
        prompt, started = random.Random(seed).choices(range(100), k=tokens), time.perf_counter()
        (result,) = llm.generate(prompt, _PARAMS, use_tqdm=False)
        seconds, (row,) = time.perf_counter() - started, result.outputs[0].logprobs
        return FirstToken(seconds, result.num_cached_tokens, [it.logprob for it in row.values()])

    with (
        folder_of(CONFIGS[name]) as folder,
        LLM(folder, device=DEVICE, load_format="dummy", **sizes) as llm,
    ):
        *_, on_gpu = map(ask, (0, 1, 2, 3, 4, 4))  # which compile the kernels, and pin the memory
        cold, evicting_new, _, evicting_saved = map(ask, (5, 4, 5, 4))
    for pages, hit in ("saved", evicting_saved), ("new", evicting_new):
        if hit.cached_tokens < tokens - 64 or not hit.logprobs == on_gpu.logprobs != cold.logprobs:
            raise WrongResult(f"the hit is {hit}, but on the GPU it was {on_gpu}")
        beside = (
            f"{hit.seconds:.3f} s; cold {cold.seconds:.2f} s; on the GPU {on_gpu.seconds:.3f} s"
        )
        work = f"{tokens} tokens, evicting {pages} pages"
        yield Figure(work, cold.seconds / hit.seconds, "× sooner", beside)

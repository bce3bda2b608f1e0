"""A long prompt whose pages a GPU has evicted to host memory, beside computing it."""

import random
import time
from collections.abc import Iterator

from gpu_figures import Figure
from gpu_models import CONFIGS, folder_of
from gpu_reference import WrongResult

from whimbrel import LLM, SamplingParams

DEVICE = "cuda"
_PARAMS = SamplingParams(max_tokens=1, temperature=0, logprobs=5)


def host_hit(
    bandwidth: float, name: str = "Llama-3.1-8B", tokens: int = 32_000
) -> Iterator[Figure]:
    """The GPU's cache holds one prompt, so each evicts the one before.

    The hit must give the bits that the prompt gave while it was still on the GPU.
    """
    sizes = {"max_total_tokens": tokens + 64, "host_cache_size": tokens * 3 * 2**17}

    def first_token(seed: int) -> tuple[float, int, list[float]]:
        prompt, started = random.Random(seed).choices(range(100), k=tokens), time.perf_counter()
        (result,) = llm.generate(prompt, _PARAMS, use_tqdm=False)
        seconds, (row,) = time.perf_counter() - started, result.outputs[0].logprobs
        return seconds, result.num_cached_tokens, sorted(it.logprob for it in row.values())

    with (
        folder_of(CONFIGS[name]) as folder,
        LLM(folder, device=DEVICE, load_format="dummy", **sizes) as llm,
    ):
        first_token(0)  # which compiles the kernels
        first_token(1)
        *_, expected = first_token(1)
        first_token(2)
        first_token(1)  # which pins the rest of the memory
        cold, _, other = first_token(3)
        warm, cached, logprobs = first_token(1)
    error = max(abs(ours - theirs) for ours, theirs in zip(logprobs, expected, strict=True))
    if cached < tokens - 64 or not logprobs == expected != other:
        raise WrongResult(f"{cached} tokens were cached, with logprobs off by {error:.3g}")
    beside = f"cold takes {cold:.2f} s, {cold / warm:.1f} × as long; both evict a prompt"
    yield Figure(f"{name} {tokens} tokens from the host", warm, "s", beside)

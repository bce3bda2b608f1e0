"""Our attention beside `--attention-backend flashinfer`: single ops, and then a whole model.

pip install flashinfer-python==0.6.3 apache-tvm-ffi==0.1.9  # for PyTorch 2.11

An op's time leaves out FlashInfer's plan, which all layers share. The model's includes it.
"""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from gpu_figures import Figure
from gpu_kernels import DIM, FP8_TOLERANCE, HEADS, normal, paged
from gpu_models import checked
from gpu_reference import check
from torch import Tensor

from whimbrel.backends.cuda import CudaBackend
from whimbrel.backends.cuda.mla import flash
from whimbrel.backends.cuda.probe import seconds
from whimbrel.ops.batch import Batch
from whimbrel.ops.mla import LatentFormat, Latents

BACKENDS = "triton", "flashinfer"
TREE = [0, 0, 0b1, 0b10, 0b11, 0b1010, 0b10110, 0b1100]  # the masks of one request's nodes


def exact(q: Tensor, keys: Tensor, values: Tensor, scale: float, mask: int = 0) -> Tensor:
    """A last token's attention in float32: `[heads, dim]` and two `[kv_heads, keys, dim]`."""
    scores = q.float().unflatten(0, (len(keys), -1)) @ keys.float().mT * scale
    scores[..., [-2 - bit for bit in range(mask.bit_length()) if mask >> bit & 1]] = -torch.inf
    return (scores.softmax(-1) @ values.float()).flatten(0, 1)


def compare(
    work: str, ours: Callable[[], Tensor], theirs: Callable[[], Tensor], last_row: Tensor
) -> Figure:
    """Time both, once they agree with each other and their last rows are right."""
    results, tolerance = (ours(), theirs()), 4 * FP8_TOLERANCE if "FP8" in work else 0.02
    for name, result in zip(BACKENDS, results, strict=True):
        check(f"{work}, {name}", result[-1], last_row, tolerance)
    check(work, *results, tolerance)
    our_time, their_time = seconds(ours, theirs, repeats=4)
    beside = f"{1e6 * our_time:.0f} and {1e6 * their_time:.0f} µs"
    return Figure(work, their_time / our_time, "× FlashInfer", beside)


def last_pages(batch: Batch) -> Tensor:
    return batch.pages[batch.page_starts[-2] :]


def attention(bandwidth: float) -> Iterator[Figure]:
    """At Llama-3.1-8B's sizes."""
    backends = [CudaBackend("bfloat16", name) for name in BACKENDS]
    cases = {  # requests, and each one's keys and queries
        "decode, 1 × 4096": (1, 4096, 1),
        "decode, 64 × 4096": (64, 4096, 1),
        "decode, 64 × 4096, FP8 cache": (64, 4096, 1),
        "trees of 8, 16 × 4096": (16, 4096, len(TREE)),
        "prefill, 2048": (1, 2048, 2048),
        "prefill, 8192": (1, 8192, 8192),
        "prefill, 8192, FP8 cache": (1, 8192, 8192),
    }
    for work, (requests, keys, queries) in cases.items():
        cache, batch = paged(backends[0], requests, keys, queries)
        q, entries, masks = normal(requests * queries, HEADS, DIM), cache, [0]
        if "FP8" in work:
            cache = cache.to(torch.float8_e4m3fn)
            cache, entries = cache.view(torch.uint8), cache.bfloat16()
        if "trees" in work:
            masks = TREE * requests
            batch = replace(batch, masks=torch.tensor(masks, dtype=torch.int32, device=q.device))
        k, v = entries[last_pages(batch)].permute(1, 2, 0, 3, 4).flatten(2, 3)
        works = (partial(ops.attention.attention, q, cache, batch, DIM**-0.5) for ops in backends)
        yield compare(work, *works, exact(q[-1], k, v, DIM**-0.5, masks[-1]))


def latent_decode(bandwidth: float) -> Iterator[Figure]:
    """At DeepSeek-V3's sizes, with all of its heads and with those of one rank in eight."""
    ours, theirs = (CudaBackend("bfloat16", name) for name in BACKENDS)
    _, batch = paged(ours, 64, 4096, 1)
    batch, scale = replace(batch, positions=batch.key_lengths - 1), 192**-0.5
    cache = normal(len(batch.pages) + 1, ours.page_size, 576)
    keys, format = [Latents(cache, ours.mla.key_ranges(batch))], LatentFormat(512, 64, "bfloat16")
    last = cache[last_pages(batch)].view(1, -1, 576)
    for heads in 16, 128:
        q = normal(64, heads, 512), normal(64, heads, 64)
        yield compare(
            f"latent decode, 64 × 4096, {heads} heads",
            partial(ours.mla.attend, *q, keys, format, scale),
            partial(flash.attend, theirs.mla.planner, *q, cache, scale, batch),
            exact(torch.cat(q, -1)[-1], last, last[..., :512], scale),
        )


def model(bandwidth: float, name: str = "Llama-3.1-8B") -> Iterator[Figure]:
    loads = {"one stream": (1, 128, 256), "64 × (1024 + 256)": (64, 1024, 256)}
    rates = {load: [] for load in loads}
    for backend in BACKENDS:
        with checked(name, attention_backend=backend) as run:
            for load, sizes in loads.items():
                run.warm_up(*sizes)
                rates[load].append(statistics.median(run.rate(*sizes) for _ in range(3)))
    for load, (ours, theirs) in rates.items():
        beside = f"{ours:.0f} and {theirs:.0f} tokens/s"
        yield Figure(f"{name}, {load}", ours / theirs, "× FlashInfer", beside)


def side_by_side(bandwidth: float) -> Iterator[Figure]:
    for case in attention, latent_decode, model:
        yield from case(bandwidth)

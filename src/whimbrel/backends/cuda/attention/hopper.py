"""Launches Hopper's prefill attention."""

import torch

from whimbrel.backends.cuda.attention import paged
from whimbrel.backends.cuda.attention.kernels.hopper_attention import PAGE, SPAN, hopper_prefill
from whimbrel.backends.cuda.attention.kernels.hopper_fp8_attention import hopper_fp8_prefill
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.tma import describe


def prefill(gpu: Gpu, work: paged.Attention) -> None:
    """Attend for the requests that are not decodes. Over an FP8 cache, products are FP8 too."""
    q, cache, batch = work.q, work.cache, work.batch
    kernel, scales, registers = hopper_prefill, [work.scale], 168
    if cache.itemsize == 1:
        kernel, cache, registers = hopper_fp8_prefill, cache.view(torch.float8_e4m3fn), 128
        scales.append(float(work.variant.scales.value))
    (tokens, heads, dim), requests = q.shape, len(batch.key_lengths)
    sources = (
        describe(rows, PAGE.value, dim, swizzled=True)
        for rows in (q.view(tokens, heads * dim), cache.view(-1, dim))
    )
    tiles = heads * ((tokens - batch.decodes) // SPAN.value + requests - batch.decodes)
    gpu.launch(
        kernel, (min(tiles, gpu.processors),), *sources, work.out,
        batch.query_starts, batch.key_lengths, batch.page_starts, batch.pages,
        batch.decodes, requests, tiles, *scales, heads, cache.shape[2],
        num_warps=4, maxnreg=registers,
    )  # fmt: skip

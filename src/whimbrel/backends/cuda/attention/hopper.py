"""Launches Hopper's prefill attention."""

from whimbrel.backends.cuda.attention import paged
from whimbrel.backends.cuda.attention.kernels.hopper_attention import PAGE, SPAN, hopper_prefill
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.tma import describe


def prefill(gpu: Gpu, work: paged.Attention) -> None:
    q, cache, batch = work.q, work.cache, work.batch
    (tokens, heads, dim), requests = q.shape, len(batch.key_lengths)
    sources = (
        describe(rows, PAGE.value, dim, swizzled=True)
        for rows in (q.view(tokens, heads * dim), cache.view(-1, dim))
    )
    tiles = heads * ((tokens - batch.decodes) // SPAN.value + requests - batch.decodes)
    gpu.launch(
        hopper_prefill, (min(tiles, gpu.processors),), *sources, work.out,
        batch.query_starts, batch.key_lengths, batch.page_starts, batch.pages,
        batch.decodes, requests, tiles, work.scale, heads, cache.shape[2], num_warps=4, maxnreg=168,
    )  # fmt: skip

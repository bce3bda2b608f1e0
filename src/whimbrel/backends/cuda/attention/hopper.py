"""Launches Hopper's prefill attention."""

from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from whimbrel.backends.cuda.attention import paged
from whimbrel.backends.cuda.attention.kernels.hopper_attention import PAGE, SPAN, hopper_prefill
from whimbrel.backends.cuda.gpu import Gpu

_LAYOUT = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


def prefill(gpu: Gpu, work: paged.Attention) -> None:
    q, cache, batch = work.q, work.cache, work.batch
    (tokens, heads, dim), requests = q.shape, len(batch.key_lengths)
    sources = (
        TensorDescriptor.from_tensor(rows, [PAGE.value, dim], _LAYOUT)
        for rows in (q.view(tokens, heads * dim), cache.view(-1, dim))
    )
    tiles = heads * ((tokens - batch.decodes) // SPAN.value + requests - batch.decodes)
    gpu.launch(
        hopper_prefill, (min(tiles, gpu.processors),), *sources, work.out,
        batch.query_starts, batch.key_lengths, batch.page_starts, batch.pages,
        batch.decodes, requests, tiles, work.scale, heads, cache.shape[2], num_warps=4, maxnreg=168,
    )  # fmt: skip

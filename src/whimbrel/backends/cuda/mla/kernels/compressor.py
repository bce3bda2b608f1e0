"""DeepSeek-V4's compressor, as `MlaOps.compress` states it."""

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.cuda.kernels.key_ranges import locate, span


@triton.jit
def compress(
    state, bias, ranges, out, size,
    RATIO: tl.constexpr, GROUPS: tl.constexpr, PAGING: tl.constexpr, BLOCK: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """Pool `GROUPS` groups of `RATIO` tokens into `size` channels, where a token ends a group."""
    pdl.follow(SM)
    token, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _, end = span(ranges, token)
    pooled = tl.zeros((BLOCK,), tl.float32)
    if end % RATIO == 0:
        term, width = tl.arange(0, GROUPS * RATIO), GROUPS * size
        j = end - GROUPS * RATIO + term
        page, row = locate(ranges, token, tl.maximum(j, 0), PAGING)
        channel = (term // RATIO * size)[:, None] + tl.minimum(c, size - 1)[None, :]
        values = state + ((page * PAGING.entries + row) * 2 * width)[:, None] + channel
        gates = tl.load(values + width) + tl.load(bias + (term % RATIO * width)[:, None] + channel)
        gates = tl.where(j[:, None] >= 0, gates, -float("inf"))
        weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
        pooled = tl.sum(weights * tl.load(values), 0) / tl.sum(weights, 0)
    tl.store(out + token * size + c, pooled, c < size)

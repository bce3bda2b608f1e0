"""DeepSeek-V4's compressor and hyper-connections, as `ops.latent` states them."""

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
    """`size` channels come out. Each of the `GROUPS` groups that are pooled has its own."""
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


@triton.jit
def _logits(source, i, inside, inverse):
    logits, scales, bias = source
    x = tl.load(logits + i, inside, 0.0) * inverse
    return x * tl.load(scales + i, inside, 0.0) + tl.load(bias + i, inside, 0.0)


@triton.jit
def read_streams(
    streams, logits, scales, bias, out, routes, logit_stride, width, norm_eps, eps, iterations,
    N: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.follow(SM)
    token, n, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK)
    streams += (token * N + n) * width + c[None, :]
    squares = tl.zeros((BLOCK_N, BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        x = tl.load(streams + start, (n < N) & (start + c < width)[None, :], 0.0).to(tl.float32)
        squares += x * x
    inverse = tl.rsqrt(tl.sum(squares) / (N * width) + norm_eps)
    source = logits + token * logit_stride, scales, bias
    shares = tl.sigmoid(_logits(source, n, n < N, inverse)) + eps
    for start in range(0, width, BLOCK):
        x = tl.load(streams + start, (n < N) & (start + c < width)[None, :], 0.0).to(tl.float32)
        tl.store(out + token * width + start + c, tl.sum(x * shares, 0), start + c < width)

    if routes is not None:
        routes += token * (N + N * N)
        tl.store(routes + n, 2 * tl.sigmoid(_logits(source, N + n, n < N, inverse)), n < N)
        m = tl.arange(0, BLOCK_N)[None, :]
        inside, place = (n < N) & (m < N), n * N + m
        mix = tl.where(m < N, _logits(source, 2 * N + place, inside, inverse), -float("inf"))
        mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
        mix = tl.where(inside, mix / tl.sum(mix, 1, keep_dims=True) + eps, 0.0)
        mix /= tl.sum(mix, 0, keep_dims=True) + eps
        for _ in range(iterations - 1):
            mix /= tl.sum(mix, 1, keep_dims=True) + eps
            mix /= tl.sum(mix, 0, keep_dims=True) + eps
        tl.store(routes + N + place, mix, inside)


@triton.jit
def write_streams(
    x, streams, routes, out, x_stride, width,
    N: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.follow(SM)
    token, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N)[:, None]
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    routes += token * (N + N * N) + n
    mixed = tl.load(routes, n < N) * tl.load(x + token * x_stride + c, c < width).to(tl.float32)
    for source in tl.static_range(N):
        stream = tl.load(streams + (token * N + source) * width + c, c < width).to(tl.float32)
        mixed += tl.load(routes + N + source * N, n < N) * stream
    tl.store(out + (token * N + n) * width + c, mixed, (n < N) & (c < width))

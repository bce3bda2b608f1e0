"""Hyper-connections on a GPU."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.ops.hyper_connection import HyperConnectionOps, Mixing

_BLOCK = 1024


@dataclass
class CudaHyperConnection(HyperConnectionOps):
    gpu: Gpu

    def spread_streams(self, x: Tensor, count: int) -> Tensor:
        return x[:, None].repeat(1, count, 1)

    def read_streams(
        self, streams: Tensor, logits: Tensor, mixing: Mixing
    ) -> tuple[Tensor, Tensor]:
        gpu, (tokens, n, width) = self.gpu, streams.shape
        out = gpu.empty(tokens, width, dtype=streams.dtype)
        routes = gpu.empty(tokens, logits.shape[1] - n)
        gpu.launch(
            read_streams, (tokens,), streams, logits, mixing.scales, mixing.bias,
            out, routes if routes.shape[1] else None, logits.stride(0), width,
            float(mixing.norm_eps), float(mixing.eps), mixing.iterations, n, power_of_two(n),
            _BLOCK,
        )  # fmt: skip
        return out, routes

    def write_streams(self, x: Tensor, streams: Tensor, routes: Tensor) -> Tensor:
        (tokens, n, width), out = streams.shape, self.gpu.empty(*streams.shape, dtype=x.dtype)
        self.gpu.launch(
            write_streams, (tokens, blocks(width, _BLOCK)), x, streams, routes, out,
            x.stride(0), width, n, power_of_two(n), _BLOCK,
        )  # fmt: skip
        return out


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

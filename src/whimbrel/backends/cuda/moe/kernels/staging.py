"""Copies rows to and from pinned memory for experts on the host, sooner than a memcpy would."""

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import pdl


@triton.jit
def send(
    x, weights, ids, host_x, host_weights, host_ids, x_stride, width,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.follow(SM)
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(host_x + row * width + i, tl.load(x + row * x_stride + i, i < width), i < width)
    pair = row * TOP_K + i
    tl.store(host_weights + pair, tl.load(weights + pair, i < TOP_K), i < TOP_K)
    tl.store(host_ids + pair, tl.load(ids + pair, i < TOP_K), i < TOP_K)


@triton.jit
def receive(sums, shared, out, shared_stride, width, BLOCK: tl.constexpr, SM: tl.constexpr):
    pdl.follow(SM)
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(sums + row * width + i, i < width, cache_modifier=".cv")
    if shared is not None:
        total += tl.load(shared + row * shared_stride + i, i < width)
    tl.store(out + row * width + i, total, i < width)

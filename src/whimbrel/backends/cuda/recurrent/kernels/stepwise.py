"""Gated DeltaNet and Mamba-2 a token at a time, for decodes and for draft tokens.

A page holds float32 `[heads, value_dim, key_dim]`. The rows of a head's state do not depend on each
other, so a block takes some of them. The two rules share their kernels, here and in `chunked`.

Operands travel as tuples: `inputs` is `(q, k, v, dt, beta)`, `strides` has their strides between
tokens, and `weights` is `(rate, bias, skip)`. Mamba-2 has no `beta`, and DeltaNet no `skip`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import epilogue, pdl
from whimbrel.ops.recurrent import L2_EPS

_L2_EPS = tl.constexpr(L2_EPS)


@dataclass(frozen=True)
class Mixer:
    """The sizes and the rule that a kernel is compiled for."""

    heads: int
    group: int  # value heads to a key head
    key_dim: int
    value_dim: int
    is_delta: bool  # the delta rule, or else Mamba-2
    least_step: float  # the limits of Δ
    most_step: float


@triton.jit
def locate(tables, request):
    """A request's first row, its number of rows, its state's page, and whether it has a state."""
    query_starts, key_lengths, page_starts, pages = tables
    begin = tl.load(query_starts + request)
    count = tl.load(query_starts + request + 1) - begin
    page = tl.load(pages + tl.load(page_starts + request)).to(tl.int64)
    return begin.to(tl.int64), count, page, tl.load(key_lengths + request) > count


@triton.jit
def gates(inputs, strides, weights, token, live, head, MIXER: tl.constexpr):
    """The log of the state's decay at `token`, and the gain of its update. Both 0 unless `live`."""
    dt = tl.load(inputs[3] + token * strides[3] + head, live, 0.0).to(tl.float32)
    step = tl.maximum(epilogue.softplus(dt + tl.load(weights[1] + head)), MIXER.least_step)
    if MIXER.most_step < float("inf"):
        step = tl.minimum(step, MIXER.most_step)
    gain = step
    if MIXER.is_delta:
        gain = tl.sigmoid(tl.load(inputs[4] + token * strides[4] + head, live, 0.0).to(tl.float32))
    return tl.where(live, -tl.load(weights[0] + head) * step, 0.0), tl.where(live, gain, 0.0)


@triton.jit
def inverse_length(x):
    """The factors `[rows]` that normalise the rows of `x` for the delta rule."""
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + _L2_EPS)


@triton.jit(do_not_specialize=["first"])
def stepwise_scan(
    inputs, strides, weights, state, out, tables, keep, first,
    MIXER: tl.constexpr, DECODES: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_K: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """Run `BLOCK_V` rows of one head's state through the tokens of request `first + grid[1]`."""
    pdl.release(SM)
    PARTS: tl.constexpr = (MIXER.value_dim + BLOCK_V - 1) // BLOCK_V
    request, head = first + tl.program_id(1), tl.program_id(0) // PARTS
    begin, count, page, resumes = locate(tables, request)
    first_row = tl.program_id(0) % PARTS * BLOCK_V
    row, d = first_row + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_K)
    has_row, has_d = row < MIXER.value_dim, (d < MIXER.key_dim)[None, :]
    value, key = head * MIXER.value_dim + row, head // MIXER.group * MIXER.key_dim + d[None, :]
    state += page * (MIXER.heads * MIXER.value_dim * MIXER.key_dim)
    if DECODES:
        line = (head * MIXER.value_dim + first_row) * MIXER.key_dim
        line += tl.arange(0, 32) * (BLOCK_V * BLOCK_K // 32)
        pdl.touch(state + tl.minimum(line, MIXER.heads * MIXER.value_dim * MIXER.key_dim - 1), SM)
    state += value[:, None] * MIXER.key_dim + d[None, :]
    pdl.wait(SM)
    kept = count if keep is None else tl.load(keep + request)
    s = tl.load(state, has_row[:, None] & has_d & resumes, 0.0)
    for t in range(1 if DECODES else count):
        token = begin + t
        q = tl.load(inputs[0] + token * strides[0] + key, has_d, 0.0).to(tl.float32)
        k = tl.load(inputs[1] + token * strides[1] + key, has_d, 0.0).to(tl.float32)
        v = tl.load(inputs[2] + token * strides[2] + value, has_row, 0.0).to(tl.float32)
        log_decay, gain = gates(inputs, strides, weights, token, t >= 0, head, MIXER)
        s *= tl.exp(log_decay)
        if MIXER.is_delta:
            q *= inverse_length(q)[:, None] * MIXER.key_dim**-0.5
            k *= inverse_length(k)[:, None]
            s += (gain * (v - tl.sum(s * k, 1)))[:, None] * k
            y = tl.sum(s * q, 1)
        else:
            s += (gain * v)[:, None] * k
            y = tl.sum(s * q, 1) + tl.load(weights[2] + head) * v
        tl.store(state, s, has_row[:, None] & has_d & (t + 1 == kept))
        tl.store(out + token * (MIXER.heads * MIXER.value_dim) + value, y, has_row)

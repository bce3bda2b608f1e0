"""Applies RoPE to queries and keys, and stores keys and values in the KV cache."""

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import float8, pdl


@triton.jit
def rope_store(
    q, k, v, cache, cos_sin, query_scales, positions, slots, q_gain, k_gain, q_eps, k_eps,
    key_factor, value_factor, q_stride, k_stride, v_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """A token's first blocks rotate its queries in place; the others store its keys and values."""
    pdl.release(SM)
    HALF: tl.constexpr = DIM // 2
    QUERY_BLOCKS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i = tl.arange(0, BLOCK_D)[None, :]
    position = tl.load(positions + token).to(tl.int64)
    # Pair i is at `low` and `high`. Values past the rotated ones pair up too, with an angle of 0.
    low, high = i, i + HALF
    if ROTARY < DIM:
        low = tl.where(i < ROTARY // 2, i, i + ROTARY // 2)
        high = tl.where(i < ROTARY // 2, i + ROTARY // 2, i + HALF)
    cos, sin = 1.0, 0.0
    if cos_sin is not None:
        angles = cos_sin + position * ROTARY + i
        cos = tl.load(angles, i < ROTARY // 2, 1.0)
        sin = tl.load(angles + ROTARY // 2, i < ROTARY // 2, 0.0)
    if block < QUERY_BLOCKS:
        head = block * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        inside = (head < HEADS) & (i < HALF)
        queries = q + token * q_stride + head * DIM
        factor = 1.0 if query_scales is None else tl.load(query_scales + position)
        a, b = _rotated(queries, inside, cos, sin, q_gain, q_eps, low, high, DIM, SM)
        # In a small tile several threads read each element, and must before one of them writes it.
        tl.debug_barrier()
        _store_pairs(queries + low, queries + high, a, b, factor, inside, SM)
    else:
        head = (block - QUERY_BLOCKS) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        inside = (head < KV_HEADS) & (i < HALF)
        slot = tl.load(slots + token).to(tl.int64)
        entry = cache + ((slot // PAGE * 2 * KV_HEADS + head) * PAGE + slot % PAGE) * DIM
        keys, values = k + token * k_stride + head * DIM, v + token * v_stride + head * DIM + i
        a, b = _rotated(keys, inside, cos, sin, k_gain, k_eps, low, high, DIM, SM)
        first, second = tl.load(values, inside), tl.load(values + HALF, inside)
        _store_pairs(entry + low, entry + high, a, b, key_factor, inside, SM)
        stored = entry + KV_HEADS * PAGE * DIM + i
        _store_pairs(stored, stored + HALF, first, second, value_factor, inside, SM)


@triton.jit
def _rotated(source, inside, cos, sin, gain, eps, low, high, DIM: tl.constexpr, SM: tl.constexpr):
    if gain is not None:
        a_gain, b_gain = tl.load(gain + low, high < DIM, 0.0), tl.load(gain + high, high < DIM, 0.0)
    pdl.wait(SM)
    a = tl.load(source + low, inside, 0.0).to(tl.float32)
    b = tl.load(source + high, inside, 0.0).to(tl.float32)
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + eps)
        a, b = a * inverse * a_gain, b * inverse * b_gain
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def _store_pairs(low, high, a, b, factor, inside, SM: tl.constexpr):
    a, b = a.to(tl.float32) * factor, b.to(tl.float32) * factor
    if low.dtype.element_ty == tl.uint8:
        a, b = float8.narrow(a, SM), float8.narrow(b, SM)
    tl.store(low, a, inside)
    tl.store(high, b, inside)

"""Kernels that treat each token on its own. Arithmetic is float32, rounded once."""

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import epilogue, float8, pdl


@triton.jit
def rms_norm(
    x, residual, weight, bias, out, x_stride, residual_stride, width, eps, scale,
    CENTERED: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """With a residual, adds `scale · x` to it and norms the rounded sum, as transformers does.

    A block takes one group of `width` columns of one row.
    """
    pdl.release(SM)
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK) < width
    i = tl.program_id(1) * width + tl.arange(0, BLOCK)
    gain = tl.load(weight + i, inside)
    pdl.wait(SM)
    values = tl.load(x + row * x_stride + i, inside, 0.0).to(tl.float32)
    if residual is not None:
        residual += row * residual_stride + i
        values = values * scale + tl.load(residual, inside, 0.0).to(tl.float32)
        rounded = values.to(residual.dtype.element_ty)
        tl.store(residual, rounded, inside)
        values = rounded.to(tl.float32)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / width + eps) * gain
    if bias is not None:
        values += tl.load(bias + i, inside)
    tl.store(out + row * tl.num_programs(1) * width + i, values, inside)


@triton.jit
def _piece(width, BLOCK: tl.constexpr):
    """This block's row and columns. Blocks follow each other in the order of memory."""
    pieces = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // pieces).to(tl.int64)
    return row, tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def gate(
    gates, ups, out, gate_stride, up_stride, width,
    EPILOGUE: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.follow(SM)
    row, i = _piece(width, BLOCK)
    first = tl.load(gates + row * gate_stride + i, i < width, 0.0).to(tl.float32)
    second = tl.load(ups + row * up_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * width + i, epilogue.activate(first, second, EPILOGUE), i < width)


@triton.jit
def gelu(x, out, x_stride, width, BLOCK: tl.constexpr, SM: tl.constexpr):
    pdl.follow(SM)
    row, i = _piece(width, BLOCK)
    values = tl.load(x + row * x_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * width + i, values * (1 + tl.erf(values * 0.5**0.5)) / 2, i < width)


@triton.jit
def scale_rows(
    x, factors, out, x_stride, factor_stride, width, BLOCK: tl.constexpr, SM: tl.constexpr
):
    pdl.follow(SM)
    row, i = _piece(width, BLOCK)
    values = tl.load(x + row * x_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * width + i, values * tl.load(factors + row * factor_stride), i < width)


@triton.jit
def take_rows(x, rows, out, x_stride, width, BLOCK: tl.constexpr, SM: tl.constexpr):
    pdl.follow(SM)
    row, i = _piece(width, BLOCK)
    x += tl.load(rows + row).to(tl.int64) * x_stride
    tl.store(out + row * width + i, tl.load(x + i, i < width), i < width)


@triton.jit
def put_rows(
    x, rows, target, x_stride, target_stride, width,
    ADDS: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Over what is there, or added to it."""
    pdl.follow(SM)
    row, i = _piece(width, BLOCK)
    values = tl.load(x + row * x_stride + i, i < width)
    target += (row if rows is None else tl.load(rows + row).to(tl.int64)) * target_stride + i
    if ADDS:
        values = values.to(tl.float32) + tl.load(target, i < width).to(tl.float32)
    tl.store(target, values, i < width)


@triton.jit
def reorder(
    x, orders, experts, out, x_stride, width,
    SHARE: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Row `m` of `out` is `x[m // SHARE]`, its columns in the order that `experts[m]` wants."""
    pdl.follow(SM)
    row, i = _piece(width, BLOCK)
    if experts is not None:
        orders += tl.maximum(tl.load(experts + row), 0) * width
    x += row // SHARE * x_stride + tl.load(orders + i, i < width, 0)
    tl.store(out + row * width + i, tl.load(x), i < width)


@triton.jit
def rope_store(
    q, k, v, cache, cos_sin, query_scales, positions, slots, q_gain, k_gain, q_eps, k_eps,
    key_factor, value_factor, q_stride, k_stride, v_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """A token's first blocks rotate its queries in place; the others store its keys and values."""
    pdl.release(SM)
    HALF: tl.constexpr = DIM // 2
    QUERY_BLOCKS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i = tl.arange(0, BLOCK_D)[None, :]
    position = tl.load(positions + token).to(tl.int64)
    cos, sin = 1.0, 0.0
    if cos_sin is not None:
        angles = cos_sin + position * DIM + i
        cos, sin = tl.load(angles, i < HALF, 0.0), tl.load(angles + HALF, i < HALF, 0.0)
    if block < QUERY_BLOCKS:
        head = block * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        inside = (head < HEADS) & (i < HALF)
        queries = q + token * q_stride + head * DIM + i
        factor = 1.0 if query_scales is None else tl.load(query_scales + position)
        a, b = _rotated(queries, inside, cos, sin, q_gain, q_eps, i, HALF, SM)
        # In a small tile several threads read each element, and must before one of them writes it.
        tl.debug_barrier()
        _store_halves(queries, a, b, factor, inside, HALF, SM)
    else:
        head = (block - QUERY_BLOCKS) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        inside = (head < KV_HEADS) & (i < HALF)
        slot = tl.load(slots + token).to(tl.int64)
        entry = cache + ((slot // PAGE * 2 * KV_HEADS + head) * PAGE + slot % PAGE) * DIM + i
        keys, values = k + token * k_stride + head * DIM + i, v + token * v_stride + head * DIM + i
        a, b = _rotated(keys, inside, cos, sin, k_gain, k_eps, i, HALF, SM)
        first, second = tl.load(values, inside), tl.load(values + HALF, inside)
        _store_halves(entry, a, b, key_factor, inside, HALF, SM)
        _store_halves(entry + KV_HEADS * PAGE * DIM, first, second, value_factor, inside, HALF, SM)


@triton.jit
def _rotated(source, inside, cos, sin, gain, eps, i, HALF: tl.constexpr, SM: tl.constexpr):
    if gain is not None:
        a_gain, b_gain = tl.load(gain + i, i < HALF, 0.0), tl.load(gain + HALF + i, i < HALF, 0.0)
    pdl.wait(SM)
    a = tl.load(source, inside, 0.0).to(tl.float32)
    b = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)
        a, b = a * inverse * a_gain, b * inverse * b_gain
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def _store_halves(target, a, b, factor, inside, HALF: tl.constexpr, SM: tl.constexpr):
    a, b = a.to(tl.float32) * factor, b.to(tl.float32) * factor
    if target.dtype.element_ty == tl.uint8:
        a, b = float8.narrow(a, SM), float8.narrow(b, SM)
    tl.store(target, a, inside)
    tl.store(target + HALF, b, inside)

"""Rotates, rounds and stores latents and the indexer's vectors, in the formats of `ops`."""

from dataclasses import dataclass

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import float8, pdl
from whimbrel.ops.mla import LATENT_GROUP

GROUP = tl.constexpr(LATENT_GROUP)
_SMALLEST_PEAK = tl.constexpr(1e-4)


@dataclass(frozen=True)
class Vector:
    """A vector's size and the part of it that RoPE rotates, as a kernel is compiled for them."""

    width: int
    first: int
    rotary: int
    interleaved: bool
    encoding: str = ""  # of the indexer
    hadamard: bool = False


@triton.jit
def _pairing(i, position, cos_sin, VECTOR: tl.constexpr):
    """RoPE's terms for values `i`: whether each is rotated, its partner, cosine and signed sine."""
    HALF: tl.constexpr = VECTOR.rotary // 2
    j = i - VECTOR.first
    is_rotary = (j >= 0) & (j < VECTOR.rotary)
    is_second = j & 1 == 1 if VECTOR.interleaved else j >= HALF
    distance = 1 if VECTOR.interleaved else HALF
    pair = j >> 1 if VECTOR.interleaved else j - tl.where(is_second, HALF, 0)
    angles = cos_sin + position.to(tl.int64) * VECTOR.rotary + pair
    cos, sin = tl.load(angles, is_rotary, 1.0), tl.load(angles + HALF, is_rotary, 0.0)
    partner = tl.where(is_second, i - distance, i + distance)
    return is_rotary, partner, cos, tl.where(is_second, sin, -sin)


@triton.jit
def _rotated(rows, live, position, cos_sin, sign, VECTOR: tl.constexpr, BLOCK: tl.constexpr):
    """Load `rows` and apply RoPE. Returns float32 `[rows, BLOCK]`, and which values it rotated."""
    i = tl.arange(0, BLOCK)[None, :]
    is_rotary, partner, cos, sin = _pairing(i, position, cos_sin, VECTOR)
    own = tl.load(rows + i, live & (i < VECTOR.width), 0.0).to(tl.float32)
    other = tl.load(rows + partner, live & is_rotary, 0.0).to(tl.float32)
    return tl.where(is_rotary, own * cos + other * (sin * sign), own), is_rotary


@triton.jit
def rotate(
    x, positions, cos_sin, heads, token_stride, head_stride, sign,
    VECTOR: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Apply RoPE in place to `x` `[tokens, heads, rotary]`, or undo it if `sign` is −1."""
    pdl.follow(SM)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    rows = x + token * token_stride + head * head_stride
    values, is_rotary = _rotated(
        rows, head < heads, tl.load(positions + token), cos_sin, sign, VECTOR, BLOCK
    )
    tl.debug_barrier()  # a partner may be another thread's
    tl.store(rows + tl.arange(0, BLOCK)[None, :], values, (head < heads) & is_rotary)


@triton.jit
def _to_bfloat16(x):
    """Round float32 to bfloat16 precision, in integers so that the interpreter agrees."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits + 0x7FFF + (bits >> 16 & 1) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _hadamard(x):
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    for level in tl.static_range(7):
        if 1 << level < WIDTH:
            a, b = x.reshape(ROWS, WIDTH >> level + 1, 2, 1 << level).permute(0, 1, 3, 2).split()
            x = tl.join(a + b, a - b).permute(0, 1, 3, 2).reshape(ROWS, WIDTH)
    return x * WIDTH**-0.5


@triton.jit
def _exponent_above(peak, largest):
    """The biased exponent of the smallest power of two that is at least `peak / largest`."""
    ratio = tl.div_rn(peak, tl.full(peak.shape, largest, tl.float32))
    return ratio.to(tl.int32, bitcast=True) + 0x7FFFFF >> 23


@triton.jit
def power_of_two(exponent):
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _encode(x, values, live, VECTOR: tl.constexpr, SM: tl.constexpr):
    """Stores rows at the byte pointers `values`, and returns their scales as int32 `[rows, 1]`."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = VECTOR.width
    i = tl.arange(0, WIDTH)[None, :]
    if VECTOR.encoding == "float32":
        tl.store(values.to(tl.pointer_type(tl.float32)) + i, x, live)
        scales = tl.full((ROWS, 1), 127 << 23, tl.int32)
    elif VECTOR.encoding == "fp8":
        peak = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), _SMALLEST_PEAK)
        exponent = _exponent_above(peak, float8.LARGEST)
        tl.store(values + i, float8.narrow(x * power_of_two(254 - exponent), SM), live)
        scales = exponent << 23
    else:
        x = x.reshape(ROWS, WIDTH // 32, 32)
        peak = tl.maximum(tl.max(tl.abs(x), 2), 6 * 2.0**-126)
        exponent = _exponent_above(peak, 6.0)
        size = tl.abs(x) * power_of_two(254 - exponent)[:, :, None]
        codes = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
        codes += (size > 2.5).to(tl.int32) + (size >= 3.5) + (size > 5)  # a tie goes to the even
        codes |= x.to(tl.int32, bitcast=True) >> 28 & 8
        low, high = codes.reshape(ROWS, WIDTH // 2, 2).split()
        tl.store(values + tl.arange(0, WIDTH // 2)[None, :], (low | high << 4).to(tl.uint8), live)
        shifts = 8 * tl.arange(0, WIDTH // 32)[None, :]
        scales = tl.sum(exponent - 127 << shifts, 1, keep_dims=True) + 0x7F7F7F7F
    return scales


@triton.jit
def index_queries(
    q, weights, positions, cos_sin, values, scales, folded,
    heads, token_stride, head_stride, weight_stride, value_bytes, first_scale, second_scale,
    VECTOR: tl.constexpr, BLOCK_H: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.follow(SM)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    rows, live, place = (
        q + token * token_stride + head * head_stride,
        head < heads,
        token * heads + head,
    )
    x, is_rotary = _rotated(
        rows, live, tl.load(positions + token), cos_sin, 1.0, VECTOR, VECTOR.width
    )
    if VECTOR.encoding != "float32":
        x = tl.where(is_rotary, _to_bfloat16(x), x)
    if VECTOR.hadamard:
        x = _hadamard(x)
    scale = _encode(x, values + place * value_bytes, live, VECTOR, SM)
    weight = tl.load(weights + token * weight_stride + head, live).to(tl.float32)
    if VECTOR.encoding == "mxfp4":
        tl.store(scales + place, scale, live)
    else:
        weight *= scale.to(tl.float32, bitcast=True)
    tl.store(folded + place, weight * first_scale * second_scale, live)


@triton.jit
def _normed(row, i, inside, moments, norm):
    gain, bias, covered = norm
    mean, inverse = moments
    x, normed = tl.load(row + i, inside, 0.0).to(tl.float32), inside & (i < covered)
    y = (x - mean) * inverse * tl.load(gain + i, normed, 0.0)
    if bias is not None:
        y += tl.load(bias + i, normed, 0.0)
    return tl.where(normed, y, x)


@triton.jit
def store_entries(
    x, positions, slots, cos_sin, gain, bias, values, scales,
    x_stride, covered, eps, page_stride, entry_stride, scale_page_stride, scale_stride,
    VECTOR: tl.constexpr, CENTERED: tl.constexpr, RATIO: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Normalise, rotate and store a token's latent or, given `scales`, its indexer key."""
    pdl.follow(SM)
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    position, slot = tl.load(positions + token), tl.load(slots + token).to(tl.int64)
    if (position + 1) % RATIO != 0 or slot < 0:
        return
    row, inside = x + token * x_stride, i < VECTOR.width
    leading = tl.load(row + i, i < covered, 0.0).to(tl.float32)
    mean = tl.sum(leading) / covered if CENTERED else 0.0
    centered = tl.where(i < covered, leading - mean, 0.0)
    moments, norm = (
        (mean, tl.rsqrt(tl.sum(centered * centered) / covered + eps)),
        (gain, bias, covered),
    )
    is_rotary, partner, cos, sin = _pairing(i, position + 1 - RATIO, cos_sin, VECTOR)
    y = (
        _normed(row, i, inside, moments, norm) * cos
        + _normed(row, partner, is_rotary, moments, norm) * sin
    )

    page, entry = slot // PAGE, slot % PAGE // RATIO
    values += page * page_stride + entry * entry_stride
    if scales is not None:
        y = _hadamard(y) if VECTOR.hadamard else y
        y = y if VECTOR.encoding == "float32" else _to_bfloat16(y)
        one = tl.zeros((1, 1), tl.int32)
        scale = _encode(y, values + one, one == 0, VECTOR, SM)
        tl.store(scales + page * scale_page_stride + entry * scale_stride + one, scale)
    elif values.dtype.element_ty == tl.uint8:
        _store_narrow_latent(y, values, VECTOR.first, VECTOR.width, SM)
    else:
        tl.store(values + i, y, inside)


@triton.jit
def _store_narrow_latent(y, row, PLAIN: tl.constexpr, WIDTH: tl.constexpr, SM: tl.constexpr):
    COUNT: tl.constexpr = (PLAIN + GROUP - 1) // GROUP
    y = y.reshape(y.shape[1] // GROUP, GROUP)
    group = tl.arange(0, y.shape[0])[:, None]
    i = group * GROUP + tl.arange(0, GROUP)[None, :]
    peak = tl.max(tl.where(i < PLAIN, tl.abs(y), 0.0), 1, keep_dims=True)
    scale = tl.maximum(peak, _SMALLEST_PEAK) / float8.LARGEST
    tl.store(row + i, float8.narrow(y * (1 / scale), SM), i < PLAIN)
    tl.store((row + PLAIN).to(tl.pointer_type(tl.float32)) + group, scale, group < COUNT)
    rotary = (row + PLAIN + 4 * COUNT).to(tl.pointer_type(tl.int16)) + i - PLAIN
    halves = (_to_bfloat16(y).to(tl.int32, bitcast=True) >> 16).to(tl.int16)
    tl.store(rotary, halves, (i >= PLAIN) & (i < WIDTH))

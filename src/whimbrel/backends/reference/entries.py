"""RoPE, quantisation and byte layouts for latents and the indexer's vectors."""

import numpy as np

from whimbrel.backends.reference.rounding import in_blocks, to_float8
from whimbrel.ops.indexer import IndexFormat, IndexVectors
from whimbrel.ops.mla import LATENT_GROUP, SCALE_BYTES, SMALLEST_PEAK, LatentFormat, PartialRope
from whimbrel.ops.tensor import BFLOAT16, FLOAT8, FLOAT8_MAX, Array
from whimbrel.ops.weights import MXFP4_GROUP, MXFP4_VALUES, pack_nibbles, unpack_nibbles

_FP4_MAX = np.float32(6)
_EXPONENT_BIAS = 127


def rotary_part(x: Array, rope: PartialRope) -> Array:
    """A view of the values that RoPE changes."""
    size = rope.cos_sin.shape[1]
    return x[..., :size] if rope.leading else x[..., x.shape[-1] - size :]


def rotate(x: Array, positions: Array, rope: PartialRope, *, inverse: bool = False) -> None:
    cos, sin = np.split(rope.cos_sin[positions][:, None], 2, axis=-1)
    sin = -sin if inverse else sin
    part = rotary_part(x, rope)
    a, b = (part[..., ::2], part[..., 1::2]) if rope.interleaved else np.split(part, 2, axis=-1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin


def to_bfloat16(x: Array) -> Array:
    return x.astype(BFLOAT16).astype(np.float32)


def hadamard(x: Array) -> Array:
    """The Hadamard transform of the last axis.

    Every back end runs its butterflies in this order, of growing span, so that all round alike.
    """
    width = x.shape[-1]
    for level in range(width.bit_length() - 1):
        a, b = x.reshape(-1, 2, 1 << level).transpose(1, 0, 2)
        x = np.stack([a + b, a - b], axis=1).reshape(x.shape)
    return x * np.float32(width**-0.5)


def encode_index(x: Array, format: IndexFormat) -> IndexVectors:
    """Quantise `[..., width]` to the bytes of its values and of its scales."""
    if format.encoding == "mxfp4":
        return _to_mxfp4(x)
    if format.encoding == "float32":
        return IndexVectors(_bytes(x), _bytes(np.ones((*x.shape[:-1], 1), np.float32)))
    peak = np.maximum(np.abs(x).max(axis=-1, keepdims=True), SMALLEST_PEAK)
    scales = np.ldexp(np.float32(1), _exponent_above(peak / np.float32(FLOAT8_MAX)))
    return IndexVectors(_bytes(to_float8(x / scales)), _bytes(scales))


def decode_index(vectors: IndexVectors, format: IndexFormat) -> Array:
    values, scales = vectors
    if format.encoding == "mxfp4":
        assert scales is not None
        exponents = np.repeat(scales.astype(np.int32) - _EXPONENT_BIAS, MXFP4_GROUP, axis=-1)
        unscaled = MXFP4_VALUES[unpack_nibbles(values)]
        return np.asarray(np.ldexp(unscaled, exponents[..., : format.width]))
    decoded = values.view(FLOAT8 if format.encoding == "fp8" else np.float32).astype(np.float32)
    return np.asarray(decoded if scales is None else decoded * scales.view(np.float32))


def encode_latents(x: Array, format: LatentFormat) -> Array:
    if not format.is_fp8:
        return x.astype(format.dtype)
    groups = in_blocks(x[:, : format.plain], LATENT_GROUP)
    scales = np.maximum(np.abs(groups).max(axis=2), SMALLEST_PEAK) / np.float32(FLOAT8_MAX)
    codes = to_float8(x[:, : format.plain] * _spread(1 / scales, format))
    parts = codes, scales, x[:, format.plain :].astype(BFLOAT16)
    return np.concatenate([_bytes(part) for part in parts], axis=1)


def decode_latents(rows: Array, format: LatentFormat) -> Array:
    if not format.is_fp8:
        return rows.astype(np.float32)
    codes, scales, rotary = np.split(rows, [format.plain, format.rotary_at], axis=1)
    plain = codes.view(FLOAT8).astype(np.float32) * _spread(scales.view(np.float32), format)
    return np.concatenate([plain, rotary.view(BFLOAT16).astype(np.float32)], axis=1)


def _spread(scales: Array, format: LatentFormat) -> Array:
    return np.repeat(scales, LATENT_GROUP, axis=1)[:, : format.plain]


def _to_mxfp4(x: Array) -> IndexVectors:
    *leading, width = x.shape
    blocks = x.reshape(*leading, width // MXFP4_GROUP, MXFP4_GROUP)
    peak = np.maximum(np.abs(blocks).max(axis=-1), _FP4_MAX * np.float32(2.0**-126))
    exponents = _exponent_above(peak / _FP4_MAX)
    sizes = np.abs(np.ldexp(blocks, -exponents[..., None]))
    borders = (MXFP4_VALUES[:7] + MXFP4_VALUES[1:8]) / 2
    below, above = (np.searchsorted(borders, sizes, side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below) | np.signbit(blocks) << 3  # a tie goes to the even
    scales = np.full((*leading, SCALE_BYTES), _EXPONENT_BIAS, np.uint8)
    scales[..., : exponents.shape[-1]] = exponents + _EXPONENT_BIAS
    return IndexVectors(pack_nibbles(codes.reshape(x.shape)), scales)


def _exponent_above(x: Array) -> Array:
    """The exponent of the smallest power of two that is at least `x`.

    It is read from the bits, since a logarithm could round one too low.
    """
    exponents: Array = (x.view(np.int32) + 0x7FFFFF >> 23) - _EXPONENT_BIAS
    return exponents


def _bytes(x: Array) -> Array:
    return np.ascontiguousarray(x).view(np.uint8)

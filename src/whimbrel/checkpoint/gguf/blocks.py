"""Unpacks GGUF's quantised block types without loss.

A row is a run of blocks. Each function here takes uint8 `[blocks, bytes]` and returns the blocks'
codes, one to a byte, and their scales.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL

from whimbrel.ops.tensor import Array

Parts = dict[str, Array]
"""`codes`; `scales` and maybe `offsets`; and, if those have two levels, `inner_scales` and
`inner_offsets`, the former two then being the outer factors."""


class Layout(NamedTuple):
    """How a block type is unpacked, and the format of the weight that it becomes."""

    split: Callable[[Array], Parts]
    bits: int  # of the `GroupedInt`
    group_size: int
    zero: int
    levels: tuple[int, ...] | None = None


def cut(blocks: Array, *sizes: int) -> list[Array]:
    """Split blocks into contiguous fields of `sizes` bytes. NumPy copies void items fastest."""
    fields = blocks.view([(str(index), f"V{size}") for index, size in enumerate(sizes)])
    return [fields[str(index)].copy().view(np.uint8) for index in range(len(sizes))]


def planes(packed: Array, bits: int, run: int) -> Array:
    """Unpack each `run` bytes: the lowest field of all of them, then the next field, and so on."""
    planes = [
        (packed // (1 << shift) & (1 << bits) - 1).view(f"V{run}") for shift in range(0, 8, bits)
    ]
    return np.stack(planes, axis=-1).view(np.uint8).reshape(len(packed), -1)


def _half(field: Array) -> Array:
    return field.view(np.float16)


def _fifth_bits(field: Array) -> Array:
    return np.unpackbits(field.ravel(), bitorder="little").reshape(len(field), -1) * 16


def _q4_0(blocks: Array) -> Parts:
    scale, nibbles = cut(blocks, 2, 16)
    return {"codes": planes(nibbles, 4, 16), "scales": _half(scale)}


def _q4_1(blocks: Array) -> Parts:
    scale, offset, nibbles = cut(blocks, 2, 2, 16)
    return {"codes": planes(nibbles, 4, 16), "scales": _half(scale), "offsets": _half(offset)}


def _q5_0(blocks: Array) -> Parts:
    scale, high, nibbles = cut(blocks, 2, 4, 16)
    return {"codes": planes(nibbles, 4, 16) | _fifth_bits(high), "scales": _half(scale)}


def _q5_1(blocks: Array) -> Parts:
    scale, offset, high, nibbles = cut(blocks, 2, 2, 4, 16)
    codes = planes(nibbles, 4, 16) | _fifth_bits(high)
    return {"codes": codes, "scales": _half(scale), "offsets": _half(offset)}


def _q8_0(blocks: Array) -> Parts:
    scale, signed = cut(blocks, 2, 32)
    return {"codes": signed ^ 128, "scales": _half(scale)}


def _iq4_xs(blocks: Array) -> Parts:
    scale, high, low, nibbles = cut(blocks, 2, 2, 4, 128)
    inner = planes(low, 4, 1) | planes(high, 2, 1) * 16
    codes = planes(nibbles, 4, 16)
    return {"codes": codes, "scales": _half(scale), "inner_scales": inner.view(np.int8) - 32}


def _k_factors(scale: Array, minimum: Array, inner_scales: Array, inner_minimums: Array) -> Parts:
    return {
        "scales": _half(scale),
        "offsets": -_half(minimum),
        "inner_scales": inner_scales.view(np.int8),
        "inner_offsets": inner_minimums.view(np.int8),
    }


def _six_bit_factors(packed: Array) -> list[Array]:
    """Unpack eight 6-bit scales and eight minimums from 12 bytes, four to a word."""
    scales, minimums, nibbles = packed.view(np.uint32).T
    return [
        np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1)
        for first, low in ((scales, nibbles), (minimums, nibbles >> 4))
    ]


def _q2_k(blocks: Array) -> Parts:
    inner, pairs, scale, minimum = cut(blocks, 16, 64, 2, 2)
    return {"codes": planes(pairs, 2, 32)} | _k_factors(scale, minimum, inner & 15, inner >> 4)


def _q3_k(blocks: Array) -> Parts:
    high, pairs, inner_low, inner_high, scale = cut(blocks, 32, 64, 8, 4, 2)
    inner = planes(inner_low, 4, 8) | planes(inner_high, 2, 4) * 16
    codes = planes(pairs, 2, 32) | planes(high, 1, 32) * 4
    return {"codes": codes, "scales": _half(scale), "inner_scales": inner.view(np.int8) - 32}


def _q4_k(blocks: Array) -> Parts:
    scale, minimum, inner, nibbles = cut(blocks, 2, 2, 12, 128)
    return {"codes": planes(nibbles, 4, 32)} | _k_factors(scale, minimum, *_six_bit_factors(inner))


def _q5_k(blocks: Array) -> Parts:
    scale, minimum, inner, high, nibbles = cut(blocks, 2, 2, 12, 32, 128)
    codes = planes(nibbles, 4, 32) | planes(high, 1, 32) * 16
    return {"codes": codes} | _k_factors(scale, minimum, *_six_bit_factors(inner))


def _q6_k(blocks: Array) -> Parts:
    nibbles, pairs, inner, scale = cut(blocks, 128, 64, 16, 2)
    codes = planes(nibbles, 4, 64) | planes(pairs, 2, 32) * 16
    return {"codes": codes, "scales": _half(scale), "inner_scales": inner.view(np.int8)}


def _mxfp4(blocks: Array) -> Parts:
    exponent, nibbles = cut(blocks, 1, 16)
    return {"codes": planes(nibbles, 4, 16), "scales": exponent}


def _nvfp4(blocks: Array) -> Parts:
    scales, nibbles = cut(blocks, 4, 32)
    return {"codes": planes(nibbles, 4, 8), "scales": np.where(scales == 0x7F, 0, scales)}


def _tq2_0(blocks: Array) -> Parts:
    pairs, scale = cut(blocks, 64, 2)
    return {"codes": planes(pairs, 2, 32), "scales": _half(scale).repeat(2, axis=1)}


LAYOUTS = {
    Type.Q4_0: Layout(_q4_0, 4, 32, 8),
    Type.Q4_1: Layout(_q4_1, 4, 32, 0),
    Type.Q5_0: Layout(_q5_0, 5, 32, 16),
    Type.Q5_1: Layout(_q5_1, 5, 32, 0),
    Type.Q8_0: Layout(_q8_0, 8, 32, 128),
    Type.Q2_K: Layout(_q2_k, 2, 16, 0),
    Type.Q3_K: Layout(_q3_k, 3, 16, 4),
    Type.Q4_K: Layout(_q4_k, 4, 32, 0),
    Type.Q5_K: Layout(_q5_k, 5, 32, 0),
    Type.Q6_K: Layout(_q6_k, 6, 16, 32),
    Type.IQ4_NL: Layout(_q4_0, 4, 32, 0, IQ4_NL.kvalues),
    Type.IQ4_XS: Layout(_iq4_xs, 4, 32, 0, IQ4_NL.kvalues),
    Type.TQ2_0: Layout(_tq2_0, 2, 128, 1),
    Type.MXFP4: Layout(_mxfp4, 4, 32, 0),
    Type.NVFP4: Layout(_nvfp4, 4, 16, 0),
}

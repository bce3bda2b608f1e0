"""Converts FP8 (e4m3) values, which are kept as bytes. GPUs before sm_89 do it in software."""

import triton
import triton.language as tl

from whimbrel.ops.tensor import FLOAT8_MAX

LARGEST = tl.constexpr(FLOAT8_MAX)


@triton.jit
def widen(codes, dtype: tl.constexpr, SM: tl.constexpr):
    """Uint8 → `dtype`, exactly."""
    if SM >= 89:
        values = codes.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        # The sign stays on top; exponent and mantissa slide into place, with a bias that is off.
        bits = codes.to(tl.int32) << 24 >> 4 & ~0x780FFFFF
        values = (bits.to(tl.float32, bitcast=True) * 2.0**120).to(dtype)
    return values


@triton.jit
def widen_pairs(pairs, SM: tl.constexpr):
    """Int16 → the low bytes and the high bytes, in float16."""
    if SM >= 89:
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 sorted; .reg .b16 low, high;
                 prmt.b32 sorted, $2, $2, 0x3120; mov.b32 {low, high}, sorted;
                 cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }""",
            "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2,
        )  # fmt: skip
    else:
        low = widen(pairs.to(tl.uint8), tl.float16, SM)
        high = widen((pairs >> 8).to(tl.uint8), tl.float16, SM)
    return low, high


@triton.jit
def operand(codes, SM: tl.constexpr):
    """Uint8 → the type in which the GPU multiplies FP8 values fastest."""
    return codes.to(tl.float8e4nv, bitcast=True) if SM >= 89 else widen(codes, tl.float16, SM)


@triton.jit
def narrow(x, SM: tl.constexpr):
    """Float32 → uint8: the nearest value, or the even one of two. What is too large saturates."""
    if SM >= 89:
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), LARGEST)
        bits = size.to(tl.int32, bitcast=True) - (120 << 23)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15  # the sum's unit is 2⁻⁹
        sign = x.to(tl.int32, bitcast=True) >> 24 & 128
        codes = (tl.where(size < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)
    return codes

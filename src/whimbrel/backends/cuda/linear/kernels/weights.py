"""Reads a tile of weights in any format, as floats.

Quantised rows are int32 words, ordered so that each thread's 16-byte load holds exactly the
weights that it must hand to the tensor cores. They give thread `c` of four the columns
`8j + 2c + e`, `e` being 0 or 1. So in a run of 16 words, word `4c + u` holds the columns
`8(u · pairs + p) + 2c + e` for each of its pairs `p`: in nibble `p + 4e`, or in byte `2p + e`.
Compiled, the reshapes below move no data. A word of nibbles spans 32 columns, so in groups of 16
its last two pairs have factors of their own.
"""

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import float8, pdl


@triton.constexpr_function
def columns_per_element(format):
    return {"dense": 1, "int8": 4, "fp8": 4}.get(format, 8)


@triton.jit
def load_weights(
    values, scales, offsets, n, start, rows, width, dtype: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, LEVELS: tl.constexpr, BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Load rows `n` from column `start`: `[len(n), BLOCK_K]`, less any outer scales.

    Only dense rows may be uneven.
    """
    PER_WORD: tl.constexpr = columns_per_element(FORMAT)
    WORDS: tl.constexpr = BLOCK_K // PER_WORD
    stride = tl.multiple_of(width // PER_WORD, 16) if FORMAT != "dense" else width
    k = start // PER_WORD + tl.arange(0, WORDS)
    pointers = values + n[:, None].to(tl.int64) * stride + k[None, :]
    if FORMAT == "dense":
        tile = tl.load(pointers) if EVEN else tl.load(pointers, k[None, :] < width, 0.0)
    else:
        PARTS: tl.constexpr = 2 if GROUP < 4 * PER_WORD else 1  # groups in a word
        GROUPS: tl.constexpr = BLOCK_K // GROUP // PARTS
        words = by_group(tl.load(pointers), GROUPS)
        place = (start // GROUP + PARTS * tl.arange(0, GROUPS))[None, :] * rows + n[:, None]
        scale = tl.load(scales + place)[:, :, None]
        offset = offsets if offsets is None else tl.load(offsets + place)[:, :, None]
        if PARTS == 1:
            tile = _widen(words, scale, offset, scale, offset, dtype, FORMAT, LEVELS, SM)
        else:
            late_scale = tl.load(scales + place + rows)[:, :, None]
            late_offset = (
                offsets if offsets is None else tl.load(offsets + place + rows)[:, :, None]
            )
            tile = _widen(words, scale, offset, late_scale, late_offset, dtype, FORMAT, LEVELS, SM)
    return tile


@triton.jit
def by_group(words, GROUPS: tl.constexpr):
    """`[rows, words]` → `[rows, GROUPS, words that share a scale]`."""
    N: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    return (
        words.reshape(N, WORDS // 16, 4, 4).permute(0, 1, 3, 2).reshape(N, GROUPS, WORDS // GROUPS)
    )


@triton.jit
def widen(words, scale, offset, dtype: tl.constexpr, FORMAT: tl.constexpr, SM: tl.constexpr):
    """Words from `by_group`, with factors `[rows, groups, 1]` → weights `[rows, columns]`."""
    return _widen(words, scale, offset, scale, offset, dtype, FORMAT, "", SM)


@triton.jit
def _widen(
    words, scale, offset, late_scale, late_offset, dtype: tl.constexpr, FORMAT: tl.constexpr,
    LEVELS: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    PER_WORD: tl.constexpr = columns_per_element(FORMAT)
    N: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1] * words.shape[2]
    first = _pair(words, scale, offset, 0, dtype, FORMAT, LEVELS, SM)
    second = _pair(words, scale, offset, 1, dtype, FORMAT, LEVELS, SM)
    if PER_WORD == 8:
        first = tl.join(first, _pair(words, late_scale, late_offset, 2, dtype, FORMAT, LEVELS, SM))
        second = tl.join(
            second, _pair(words, late_scale, late_offset, 3, dtype, FORMAT, LEVELS, SM)
        )
    tile = tl.join(first, second).reshape(N, WORDS // 4, 4, 2, PER_WORD // 2)
    return tile.permute(0, 1, 4, 2, 3).reshape(N, WORDS * PER_WORD)


@triton.jit
def _pair(
    words, scale, offset, P: tl.constexpr, dtype: tl.constexpr, FORMAT: tl.constexpr,
    LEVELS: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Dequantise pair `P` of each word, along a new last axis."""
    if scale.dtype == tl.int32 and SM > 0:
        even, odd = tl.inline_asm_elementwise(
            _int4_pair_ptx(dtype), "=h,=h,r,r", [words >> (4 * P), scale], (tl.int16, tl.int16),
            is_pure=True, pack=1,
        )  # fmt: skip
        even, odd = even.to(dtype, bitcast=True), odd.to(dtype, bitcast=True)
    else:
        if scale.dtype == tl.int32:
            offset = (scale >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
            scale = scale.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        elif FORMAT == "mxfp4":
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        elif FORMAT == "nvfp4":  # an FP8, whose bits slide into place as those of FP4 do
            scale = (scale.to(tl.int32) << 20 & ~0x780FFFFF).to(tl.float32, bitcast=True) * 2.0**120
        if FORMAT == "fp8":
            even, odd = float8.widen_pairs((words >> (16 * P)).to(tl.int16), SM)
            even, odd = even.to(tl.float32), odd.to(tl.float32)
        else:
            even = _decode(words, 16 * P if FORMAT == "int8" else 4 * P, FORMAT, LEVELS)
            odd = _decode(words, 16 * P + 8 if FORMAT == "int8" else 4 * P + 16, FORMAT, LEVELS)
        even, odd = even * scale, odd * scale
        if offset is not None:
            even, odd = even + offset, odd + offset
        even, odd = even.to(dtype), odd.to(dtype)
    return tl.join(even, odd)


@triton.constexpr_function
def _int4_pair_ptx(dtype):
    """PTX that puts two nibbles into the low bits of two floats, and scales them by two FMAs."""
    kind, base, one, middle = (
        ("bf16x2", "43004300", "3F803F80", "C308C308")  # 128, 1 and −(128 + 8)
        if dtype == tl.bfloat16
        else ("f16x2", "64006400", "3C003C00", "E408E408")  # 1024, 1 and −(1024 + 8)
    )
    return f"""{{
        .reg .b32 w, one, middle, scale, offset;
        mov.b32 one, 0x{one};
        mov.b32 middle, 0x{middle};
        prmt.b32 scale, $3, $3, 0x1010;
        prmt.b32 offset, $3, $3, 0x3232;
        lop3.b32 w, $2, 0x000F000F, 0x{base}, 0xEA;
        fma.rn.{kind} w, w, one, middle;
        fma.rn.{kind} w, w, scale, offset;
        mov.b32 {{$0, $1}}, w;
    }}"""


@triton.constexpr_function
def _four_levels(levels, index):
    """Levels `4 · index` and the next three, each plus 128, as the bytes of an int32."""
    unsigned = bytes(byte ^ 128 for byte in bytes.fromhex(levels)[4 * index : 4 * index + 4])
    return int.from_bytes(unsigned, "little", signed=True)


@triton.jit
def _decode(words, BIT: tl.constexpr, FORMAT: tl.constexpr, LEVELS: tl.constexpr):
    """The code that starts at `BIT`, as float32. Bit operations outrun the conversion unit."""
    if FORMAT == "table4":
        code = words >> BIT
        low = tl.where(code & 4 == 0, _four_levels(LEVELS, 0), _four_levels(LEVELS, 1))
        high = tl.where(code & 4 == 0, _four_levels(LEVELS, 2), _four_levels(LEVELS, 3))
        level = tl.where(code & 8 == 0, low, high) >> (code & 3) * 8
        value = (level & 255 | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif FORMAT == "int4" or FORMAT == "int4-16":
        value = ((words >> BIT) & 15 | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    elif FORMAT == "int8":
        value = ((words >> BIT) & 255 | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    else:
        # The sign stays on top; exponent and mantissa slide into place, with a bias that is off.
        value = (words << (28 - BIT) >> 6 & ~0x7E3FFFFF).to(tl.float32, bitcast=True) * 2.0**126
    return value


@triton.jit(do_not_specialize=["count"])
def expand_rows(
    values, scales, offsets, outer_scales, ids, out, count, rows, columns, width, scale,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, LEVELS: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """`out[i] = scale · weights[ids[i]]`, or all the weights if `ids` is `None`."""
    pdl.follow(SM)
    dtype: tl.constexpr = out.dtype.element_ty
    pieces = tl.cdiv(width, BLOCK_K)
    i = tl.program_id(0) // pieces * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.program_id(0) % pieces * BLOCK_K
    n = tl.minimum(i, count - 1)
    if ids is not None:
        n = tl.load(ids + n)
    tile = load_weights(
        values, scales, offsets, n, start, rows, width, dtype,
        FORMAT, GROUP, LEVELS, BLOCK_K, False, SM,
    )  # fmt: skip
    if outer_scales is not None:
        tile = (tile.to(tl.float32) * (tl.load(outer_scales + n)[:, None] * scale)).to(dtype)
    elif ids is not None:
        tile = (tile.to(tl.float32) * scale).to(dtype)
    k = start + tl.arange(0, BLOCK_K)
    inside = (i < count)[:, None] & (k < columns)[None, :]
    tl.store(out + i[:, None].to(tl.int64) * columns + k[None, :], tile, inside)

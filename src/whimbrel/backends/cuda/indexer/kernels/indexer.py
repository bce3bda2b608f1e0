"""The indexer's logits. Keys are the rows of a product, so heads are summed within a thread.

No GPU before Blackwell multiplies MXFP4. Its values are FP8 ones too, once a vector's blocks are
brought to the scale of the largest; only a block 2¹² times smaller than that loses bits.
Desktop Blackwell takes both formats through its block-scaled instructions, FP8 with scales of 1.
"""

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import float8, pdl
from whimbrel.backends.cuda.kernels.entries import power_of_two
from whimbrel.backends.cuda.kernels.key_ranges import locate, span

_ONE = tl.constexpr(127)  # as an MX scale

# Eight nibbles become FP8 codes of 64 times their value, less a `drop` of each exponent.
_NIBBLES_PTX = tl.constexpr("""{
    .reg .b32 n, a, b, s, t, even, odd;
    and.b32 n, $2, 0x77777777;
    prmt.b32 a, 0xECE8E080, 0xFCF8F4F0, n;
    shr.u32 n, n, 16;
    prmt.b32 b, 0xECE8E080, 0xFCF8F4F0, n;
    prmt.b32 even, a, b, 0x6420;
    prmt.b32 odd, a, b, 0x7531;
    sub.u32 even, even, $3;
    sub.u32 odd, odd, $3;
    prmt.b32 s, even, even, 0xBA98;
    prmt.b32 t, odd, odd, 0xBA98;
    lop3.b32 even, even, s, 0x7F7F7F7F, 0x80;
    lop3.b32 odd, odd, t, 0x7F7F7F7F, 0x80;
    shl.b32 n, $2, 4;
    lop3.b32 odd, $2, 0x80808080, odd, 0xEA;
    lop3.b32 $0, n, 0x80808080, even, 0xEA;
    mov.b32 $1, odd;
}""")


@triton.jit
def _nibble_code(nibble, drop):
    size = nibble & 7
    code = tl.where(size < 2, size * 0x60, 0x60 + 4 * size) - drop
    return (tl.maximum(code, 0) | (nibble & 8) << 4).to(tl.uint8)


@triton.jit
def from_mxfp4(packed, exponents, byte, SM: tl.constexpr):
    """Bytes `[n, width / 2]` and int32 `[n]` → the even and the odd FP8 codes, and their scale.

    `byte` counts along a row.
    """
    COUNT: tl.constexpr = packed.shape[1] // 16
    top = exponents & 255
    for block in tl.static_range(1, COUNT):
        top = tl.maximum(top, exponents >> 8 * block & 255)
    each = exponents[:, None] >> byte[None, :] // 16 * 8 & 255
    drop = tl.minimum((top[:, None] - each) * 8, 127)
    if SM > 0:
        even, odd = tl.inline_asm_elementwise(
            _NIBBLES_PTX, "=r,=r,r,r", [packed, drop.to(tl.uint8)], (tl.uint8, tl.uint8),
            is_pure=True, pack=4,
        )  # fmt: skip
    else:
        even, odd = (
            _nibble_code(packed.to(tl.int32) & 15, drop),
            _nibble_code(packed.to(tl.int32) >> 4, drop),
        )
    return even, odd, power_of_two(top) / 64


@triton.jit(do_not_specialize=["count"])
def widen_mxfp4(
    packed, exponents, factors, codes, scales, count, stride, exponent_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Convert MXFP4 vectors to FP8, even values first. Each scale is multiplied by its factor."""
    pdl.follow(SM)
    n = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), count - 1).to(tl.int64)
    d = tl.arange(0, WIDTH // 2)[None, :]
    nibbles = tl.load(packed + n[:, None] * stride + d)
    exponents = tl.load(exponents + n * exponent_stride)
    even, odd, scale = from_mxfp4(nibbles, exponents, tl.arange(0, WIDTH // 2), SM)
    tl.store(codes + n[:, None] * WIDTH + d, even)
    tl.store(codes + n[:, None] * WIDTH + WIDTH // 2 + d, odd)
    tl.store(scales + n, scale if factors is None else scale * tl.load(factors + n))


@triton.jit
def _scale_bytes(words, COUNT: tl.constexpr):
    """Int32 `[n]` → the first `COUNT` bytes of each, `[n, COUNT]`."""
    return (words[:, None] >> 8 * tl.arange(0, COUNT)[None, :]).to(tl.uint8)


@triton.jit
def _load_queries(
    q, exponents, place,
    ENCODING: tl.constexpr, WIDTH: tl.constexpr, SCALED: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The operand `[width, columns]`, with its scales if `SCALED`, or in two parts for MXFP4."""
    PART: tl.constexpr = WIDTH // 2 if ENCODING == "mxfp4" else WIDTH
    q += place[None, :] * (PART if SCALED else WIDTH) + tl.arange(0, PART)[:, None]
    if SCALED and ENCODING == "mxfp4":
        queries = tl.load(q), _scale_bytes(tl.load(exponents + place), WIDTH // 32)
    elif SCALED:
        queries = tl.load(q), tl.full((place.shape[0], WIDTH // 32), _ONE, tl.uint8)
    elif ENCODING == "mxfp4":
        queries = float8.operand(tl.load(q), SM), float8.operand(tl.load(q + PART), SM)
    else:
        queries = (tl.load(q) if ENCODING == "float32" else float8.operand(tl.load(q), SM),)
    return queries


@triton.jit
def _products(keys, page, row, q, ENCODING: tl.constexpr, SCALED: tl.constexpr, SM: tl.constexpr):
    """The products `[keys, columns]` of keys and queries, and the scale of each key."""
    values, scales, strides = keys
    rows = (values + page * strides[0] + row.to(tl.int64) * strides[1])[:, None]
    scale = tl.load(scales + page * strides[2] + row * strides[3])
    tile = tl.load(rows + tl.arange(0, q[0].shape[0])[None, :])
    if SCALED and ENCODING == "mxfp4":
        products = tl.dot_scaled(tile, _scale_bytes(scale, q[1].shape[1]), "e2m1", *q, "e2m1")
        scale = tl.full(scale.shape, 1.0, tl.float32)
    elif SCALED:
        ones = tl.full((tile.shape[0], q[1].shape[1]), _ONE, tl.uint8)
        products = tl.dot_scaled(tile, ones, "e4m3", *q, "e4m3")
        scale = scale.to(tl.float32, bitcast=True)
    elif ENCODING == "mxfp4":
        even, odd, scale = from_mxfp4(tile, scale, tl.arange(0, q[0].shape[0]), SM)
        products = tl.dot(float8.operand(odd, SM), q[1], tl.dot(float8.operand(even, SM), q[0]))
    else:
        products = tl.dot(
            tile if ENCODING == "float32" else float8.operand(tile, SM),
            q[0],
            input_precision="ieee",
        )
        scale = scale.to(tl.float32, bitcast=True)
    return products, scale


@triton.jit
def next_request(ranges, token, starts, ends, lead, end):
    """Pick out the block's tokens that belong to the same request as token `lead`.

    Returns the first token of the next request, and the keys that each token sees in this one.
    """
    following = end
    if ranges[2] is not None:
        others = (token > lead) & (tl.load(ranges[2] + token) != tl.load(ranges[2] + lead))
        following = tl.min(tl.where(others, token, end), 0)
    mine = (token >= lead) & (token < following) & (starts < ends)
    return following, tl.where(mine, tl.maximum(starts, 0), 2**30), tl.where(mine, ends, 0)


@triton.jit(do_not_specialize=["tokens", "columns", "splits"])
def index_logits(
    q, exponents, weights, keys, ranges, candidates, out,
    tokens, heads, columns, out_stride, splits,
    ENCODING: tl.constexpr, WIDTH: tl.constexpr, SCALED: tl.constexpr, PAGING: tl.constexpr,
    RELATIVE: tl.constexpr, CANDIDATE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The indexer's logits for `BLOCK_T` tokens, over one of `splits` runs of their keys.

    For MXFP4 keys, queries are FP8 as `widen_mxfp4` writes them, or if `SCALED`, MXFP4 with
    `exponents`. Nothing outside a token's range is read or written. With `candidates` or masks,
    `BLOCK_T` is 1.
    """
    pdl.follow(SM)
    first = (tl.cdiv(tokens, BLOCK_T) - 1 - tl.program_id(0)).to(tl.int64) * BLOCK_T
    token, column = (
        tl.minimum(first + tl.arange(0, BLOCK_T), tokens - 1),
        tl.arange(0, BLOCK_T * BLOCK_H),
    )
    place = tl.minimum(first + column // BLOCK_H, tokens - 1) * heads + tl.minimum(
        column % BLOCK_H, heads - 1
    )
    weight = tl.load(weights + place, column % BLOCK_H < heads, 0.0)[None, :]
    queries = _load_queries(q, exponents, place, ENCODING, WIDTH, SCALED, SM)
    starts, ends = span(ranges, token)
    out += token[None, :] * out_stride - (starts[None, :] if RELATIVE else 0)

    lead = first
    while lead < tl.minimum(first + BLOCK_T, tokens):
        following, lows, highs = next_request(ranges, token, starts, ends, lead, first + BLOCK_T)
        low, high = tl.min(lows), tl.max(highs)
        begin, end = low // BLOCK_N * BLOCK_N, high
        if candidates is not None:
            begin, end = low * 0, tl.where(low < high, columns, 0)
        run = tl.cdiv(tl.maximum(end - begin, 0), splits * BLOCK_N) * BLOCK_N
        begin += tl.program_id(1) * run
        for start in range(begin, tl.minimum(begin + run, end), BLOCK_N):
            c = tl.multiple_of(start, BLOCK_N) + tl.arange(0, BLOCK_N)
            j = c
            if candidates is not None:
                block = tl.load(
                    candidates + lead * (columns // CANDIDATE) + c // CANDIDATE, c < columns, -2
                )
                j = block * CANDIDATE + (tl.max(starts) & CANDIDATE - 1) + c % CANDIDATE
            page, row = locate(ranges, lead, tl.minimum(tl.maximum(j, low), high - 1), PAGING)
            products, scale = _products(keys, page, row, queries, ENCODING, SCALED, SM)
            terms = (tl.maximum(products, 0.0) * weight).reshape(BLOCK_N, BLOCK_T, BLOCK_H)
            seen = (j[:, None] >= lows[None, :]) & (j[:, None] < highs[None, :])
            tl.store(out + c[:, None], tl.sum(terms, 2) * scale[:, None], seen)
        lead = following

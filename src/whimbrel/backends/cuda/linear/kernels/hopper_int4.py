"""The int4 GEMV for Hopper, in Gluon, for scales that are paired with their offsets.

The tensor cores take the bare codes, so a scale costs once for each piece of a row and not once for
each weight. A warp gives them eight pieces of `x` in the place of eight tokens, and keeps of each
piece of its rows the one product that belongs to it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from whimbrel.backends.cuda.kernels import epilogue, pdl
from whimbrel.backends.cuda.linear.kernels.products import weight_rows

ROWS, PIECES = gl.constexpr(16), gl.constexpr(8)  # the shape of the matrix instruction's result
_RUN = gl.constexpr(128)  # columns in the 16 words that four threads load


@gluon.constexpr_function
def _along(axis, layout, rank):
    for other in reversed(range(rank)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def _index(size: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """`arange(size)` along one of three axes."""
    i = gl.arange(0, size, _along(AXIS, LAYOUT, 3))
    return i[:, None, None] if AXIS == 0 else i[None, :, None] if AXIS == 1 else i[None, None, :]


@gluon.jit
def _load_pieces(
    matrix, start, GROUP: gl.constexpr, PIECE: gl.constexpr, EPILOGUE: gl.constexpr,
    SUMS: gl.constexpr,
):  # fmt: skip
    """Load words `[warps, rows, 16]` and scales `[warps, rows, pieces]` from column `start`."""
    values, scales, rows, width = matrix
    WARPS: gl.constexpr = gl.num_warps()
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    first = gl.program_id(0) * ROWS
    n = weight_rows(first + _index(ROWS, 1, WORDS), rows, EPILOGUE).to(gl.int64)
    k = start // _RUN * 16 + _index(WARPS, 0, WORDS) * PIECE + _index(16, 2, WORDS)
    stride, words = width // _RUN * 16, ()
    for run in gl.static_range(0, PIECE, 16):
        own = gl.load(
            values + n * stride + k + run, k + run < stride, eviction_policy="evict_first"
        )
        words = words + (own,)  # noqa: RUF005
    n = weight_rows(first + _index(ROWS, 1, SUMS), rows, EPILOGUE)
    k = start + (_index(WARPS, 0, SUMS) * PIECES + _index(PIECES, 2, SUMS)) * PIECE
    return words, gl.load(scales + k // GROUP * rows + n, k < width, 0)


@gluon.jit
def _raised(words, dtype: gl.constexpr):
    """The low nibble of each half, on a new axis, as the low bits of the float 128 or 1024."""
    base = gl.full_like(words, 0x43004300 if dtype == gl.bfloat16 else 0x64006400)
    low, high = gl.inline_asm_elementwise(
        "{ .reg .b32 w; lop3.b32 w, $2, 0x000F000F, $3, 0xEA; mov.b32 {$0, $1}, w; }",
        "=h,=h,r,r", [words, base], (gl.int16, gl.int16), is_pure=True, pack=1,
    )  # fmt: skip
    return gl.join(low, high).to(dtype, bitcast=True)


@gluon.jit
def _multiply_pieces(x, start, columns, words, pairs):
    """The sums `[warps, rows, pieces]`. `kernels.weights` describes the order of the codes."""
    dtype: gl.constexpr = x.dtype.element_ty
    WARPS: gl.constexpr = pairs.shape[0]
    EACH: gl.constexpr = PIECES // len(words)  # pieces to a run
    PIECE: gl.constexpr = _RUN // EACH
    SUMS: gl.constexpr = pairs.type.layout
    CODES: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    INPUTS: gl.constexpr = gl.DotOperandLayout(1, SUMS, 2)
    k = start + (_index(WARPS, 0, INPUTS) * PIECES + _index(PIECES, 2, INPUTS)) * PIECE
    k += _index(PIECE, 1, INPUTS)
    inputs = gl.load(x + k, k < columns, 0.0)

    products = gl.zeros(pairs.shape, gl.float32, SUMS)
    for run in gl.static_range(len(words)):
        even = gl.join(_raised(words[run], dtype), _raised(words[run] >> 8, dtype))
        odd = gl.join(_raised(words[run] >> 4, dtype), _raised(words[run] >> 12, dtype))
        # The axes: warp, row, thread, piece, word of the piece, half, pair.
        codes = gl.join(even, odd).reshape(WARPS, ROWS, 4, EACH, 4 // EACH, 2, 4)
        codes = codes.permute(0, 3, 1, 4, 6, 2, 5).reshape(WARPS, EACH * ROWS, PIECE)
        codes = gl.convert_layout(codes, CODES, assert_trivial=True)
        every = mma_v2(codes, inputs, gl.zeros([WARPS, EACH * ROWS, PIECES], gl.float32, SUMS))
        own = run * EACH + _index(EACH * ROWS, 1, SUMS) // ROWS == _index(PIECES, 2, SUMS)
        kept = gl.sum(gl.where(own, every, 0.0).reshape(WARPS, EACH, ROWS, PIECES), 1)
        products += gl.convert_layout(kept, SUMS, assert_trivial=True)
    ones = gl.full([WARPS, ROWS, PIECE], 1, dtype, CODES)
    totals = mma_v2(ones, inputs, gl.zeros_like(products))

    scale = pairs.to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
    offset = (pairs >> 16).to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
    MIDDLE: gl.constexpr = 8 + (128 if dtype == gl.bfloat16 else 1024)
    return (products - MIDDLE * totals) * scale + totals * offset


@gluon.jit
def hopper_int4_gemv(
    x, values, scales, bias, out, rows, columns, width,
    GROUP: gl.constexpr, PIECE: gl.constexpr, EPILOGUE: gl.constexpr, ONCE: gl.constexpr,
    PREFETCH: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    """`out = x · Wᵀ`. A block loads its first weights before `x` exists: all, if `ONCE`."""
    pdl.release(SM)
    WARPS: gl.constexpr = gl.num_warps()
    STEP: gl.constexpr = WARPS * PIECES * PIECE
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    matrix = values, scales, rows, width
    words, pairs = _load_pieces(matrix, 0, GROUP, PIECE, EPILOGUE, SUMS)
    if PREFETCH.blocks > 0 and gl.program_id(0) < PREFETCH.blocks:
        lane = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
        count = rows.to(gl.int64) * (width // 8)
        pdl.prefetch_spread(values, count, gl.program_id(0), lane, PREFETCH, SM)
    pdl.wait(SM)
    if ONCE:
        sums = _multiply_pieces(x, 0, columns, words, pairs)
    else:
        sums = gl.zeros(pairs.shape, gl.float32, SUMS)
        for start in range(0, width, STEP):
            following = _load_pieces(matrix, start + STEP, GROUP, PIECE, EPILOGUE, SUMS)
            sums += _multiply_pieces(x, start, columns, words, pairs)
            words, pairs = following

    PAIRS: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [1, WARPS], [1, 0]))
    y = gl.convert_layout(gl.sum(gl.sum(sums, 2), 0), PAIRS)
    if bias is not None:
        n = gl.program_id(0) * ROWS + gl.arange(0, ROWS, PAIRS)
        y += gl.load(bias + weight_rows(n, rows, EPILOGUE))
    y = gl.ravel(epilogue.apply(y[None, :], EPILOGUE))
    n = gl.program_id(0) * y.shape[0] + gl.arange(0, y.shape[0], y.type.layout)
    gl.store(out + n, y, n < rows // (ROWS // y.shape[0]))

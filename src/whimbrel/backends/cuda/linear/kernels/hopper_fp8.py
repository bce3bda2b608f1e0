"""The FP8 GEMV for Hopper, in Gluon, for linear layers and for experts.

A thread takes 16 bytes of each of a few rows, and the 16 inputs that belong to them, which
`kernels.weights` spreads over a run of 64 columns. Inputs are not rounded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from whimbrel.backends.cuda.kernels import epilogue, float8, pdl
from whimbrel.backends.cuda.linear.kernels.products import weight_rows

PIECE = gl.constexpr(16)  # columns that a thread takes in one step


@gluon.jit
def _load_pieces(matrix, n, piece, WORDS: gl.constexpr):
    """Words `[rows, pieces, 4]` and their scales `[rows, pieces]`. `piece` is `[1, pieces]`."""
    values, scales, rows, width, group_pieces = matrix
    inside, word = (
        piece * PIECE < width,
        gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, WORDS))),
    )
    first = values + n.to(gl.int64) * gl.multiple_of(width // 4, 16) + 4 * piece
    words = gl.load(
        first[:, :, None] + word[None, :][:, None, :], inside[:, :, None], 0,
        eviction_policy="evict_first",
    )  # fmt: skip
    return words, gl.load(scales + piece // group_pieces * rows + n, inside, 0.0)


@gluon.jit
def _multiply_pieces(x, piece, columns, words, SM: gl.constexpr):
    """The unscaled sums `[rows, pieces]`. Inputs are read in pairs."""
    dtype: gl.constexpr = x.dtype.element_ty
    word = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, words.type.layout)))
    first = (piece // 4 * 32 + piece % 4)[:, :, None] + 8 * word[None, :][:, None, :]
    sums = gl.zeros_like(words, dtype=gl.float32)
    for half in gl.static_range(2):
        pair = first + 4 * half
        inputs = gl.load(x.to(gl.pointer_type(gl.int32)) + pair, 2 * pair < columns, 0)
        even_x = inputs.to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
        odd_x = (inputs >> 16).to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
        even, odd = float8.widen_pairs((words >> (16 * half)).to(gl.int16), SM)
        sums += even.to(gl.float32) * even_x
        sums += odd.to(gl.float32) * odd_x
    return gl.sum(sums, 2)


@gluon.jit
def hopper_fp8_gemv(
    x, values, scales, bias, out, experts, rows, columns, width, x_stride,
    GROUP: gl.constexpr, SHARE: gl.constexpr, EPILOGUE: gl.constexpr, BLOCK_N: gl.constexpr,
    ONCE: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    """Output `m` is `x[m // SHARE]` times `experts[m]`. If `ONCE`, one step takes a whole row.

    Without experts, a block has its first weights before its input exists.
    """
    pdl.release(SM)
    WARPS: gl.constexpr = gl.num_warps()
    PIECES: gl.constexpr = 32 * WARPS
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 32, 1], [1, WARPS, 1], [2, 1, 0])
    SUMS: gl.constexpr = gl.SliceLayout(2, WORDS)
    first, m, expert = gl.program_id(0) * BLOCK_N, gl.program_id(1), 0
    if experts is not None:
        pdl.wait(SM)
        expert = gl.load(experts + m).to(gl.int64)
        if expert < 0:
            return
        values += expert * rows * gl.multiple_of(width // 4, 16)
        scales += expert * rows * (width // GROUP)
    n = weight_rows(first + gl.arange(0, BLOCK_N, gl.SliceLayout(1, SUMS)), rows, EPILOGUE)[:, None]
    piece = gl.arange(0, PIECES, gl.SliceLayout(0, SUMS))[None, :]
    matrix = values, scales, rows, width, GROUP // PIECE
    words, scale = _load_pieces(matrix, n, piece, WORDS)
    if experts is None:
        pdl.wait(SM)

    x += m // SHARE * x_stride
    if ONCE:
        sums = _multiply_pieces(x, piece, columns, words, SM) * scale
    else:
        sums = gl.zeros_like(scale)
        for start in range(0, width // PIECE, PIECES):
            following = _load_pieces(matrix, n, start + PIECES + piece, WORDS)
            sums += _multiply_pieces(x, start + piece, columns, words, SM) * scale
            words, scale = following

    PAIRS: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [1, WARPS], [1, 0]))
    y = gl.convert_layout(gl.sum(sums, 1), PAIRS)
    if bias is not None:
        own = weight_rows(first + gl.arange(0, BLOCK_N, PAIRS), rows, EPILOGUE)
        y += gl.load(bias + expert * rows + own)
    y = gl.ravel(epilogue.apply(y[None, :], EPILOGUE))
    outputs = rows // (BLOCK_N // y.shape[0])
    place = gl.program_id(0) * y.shape[0] + gl.arange(0, y.shape[0], y.type.layout)
    gl.store(out + m * outputs + place, y, place < outputs)

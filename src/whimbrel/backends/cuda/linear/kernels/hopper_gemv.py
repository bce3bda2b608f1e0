"""The int4 and FP8 GEMV for Hopper, in Gluon, for linear layers and for experts.

The tensor cores take the bare codes, so a scale costs once for each piece of a row and not once for
each weight. A warp gives them eight pieces of `x` in the place of eight tokens, and keeps of each
piece of its rows the one product that belongs to it. Inputs are not rounded.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from whimbrel.backends.cuda.kernels import epilogue, pdl
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.kernels.head_start import HeadStart, take_turns
from whimbrel.backends.cuda.linear.kernels.products import weight_rows
from whimbrel.backends.cuda.linear.kernels.weights import columns_per_element

ROWS, PIECES = gl.constexpr(16), gl.constexpr(8)  # the shape of the matrix instruction's result
_RUN = gl.constexpr(16)  # words that four threads load


@dataclass(frozen=True)
class Gemv:
    """The settings that the kernel is compiled for."""

    format: str  # FP8, or int4 whose scales are paired with their offsets
    group: int  # columns to a scale
    piece: int  # columns
    warps: int  # that share the columns of one matrix
    once: bool  # whether they take a whole row in one step
    share: int  # pairs to a row of `x`
    terms: int  # pairs to a row of `out`
    epilogue: Epilogue
    head: HeadStart


@gluon.constexpr_function
def _slice_to(axis, layout, rank):
    for other in reversed(range(rank)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def along(size: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    """`arange(size)` along one of three axes."""
    i = gl.arange(0, size, _slice_to(AXIS, LAYOUT, 3))
    return i[:, None, None] if AXIS == 0 else i[None, :, None] if AXIS == 1 else i[None, None, :]


@gluon.jit
def thread_numbers():
    WARPS: gl.constexpr = gl.num_warps()
    return gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))


@gluon.jit
def store_sums(y, out, first, tokens, rows, EPILOGUE: gl.constexpr):
    """Apply the epilogue to a block's sums `[tokens, 16]`, and store them from token `first` on."""
    y = epilogue.apply(y, EPILOGUE)
    width = rows // (ROWS // y.shape[1])
    m = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
    n = gl.program_id(0) * y.shape[1] + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))
    gl.store(out + (first + m) * width + n[None, :], y, (m < tokens) & (n < width)[None, :])


@gluon.jit
def _locate(experts, LAYOUT: gl.constexpr, GEMV: gl.constexpr):
    """Each warp's pair, its expert or −1, and its first piece in a step: `[warps, 1, 1]`.

    Where all warps have the same pair, the first two are scalars.
    """
    warp = along(gl.num_warps(), 0, LAYOUT)
    if GEMV.terms == 1:
        pair = gl.program_id(1)
        expert = gl.to_tensor(0) if experts is None else gl.load(experts + pair)
    else:
        pair = gl.program_id(1) * GEMV.terms + warp // GEMV.warps
        expert = gl.load(experts + pair, warp < GEMV.terms * GEMV.warps, -1)
        warp %= GEMV.warps
    return pair, expert, warp * PIECES


@gluon.jit
def _own_rows(rows, LAYOUT: gl.constexpr, GEMV: gl.constexpr):
    """The block's rows of a matrix: `[1, rows, 1]`."""
    EPILOGUE: gl.constexpr = GEMV.epilogue
    return weight_rows(gl.program_id(0) * ROWS + along(ROWS, 1, LAYOUT), rows, EPILOGUE)


@gluon.jit
def _load_pieces(matrix, places, start, GEMV: gl.constexpr):
    """Load runs `[warps, rows, 16]` and scales `[warps, rows, pieces]` from column `start`."""
    values, scales, rows, width = matrix
    PER_WORD: gl.constexpr = columns_per_element(GEMV.format)
    WORDS: gl.constexpr = places[0][2].type.layout
    SUMS: gl.constexpr = places[1][2].type.layout
    OTHER: gl.constexpr = 0 if GEMV.format == "fp8" else None  # any other bits could be NaN
    _, expert, piece = places[0]
    stride, runs = width // (_RUN * PER_WORD) * _RUN, ()
    values += (expert * rows + _own_rows(rows, WORDS, GEMV)).to(gl.int64) * stride
    k = start // (_RUN * PER_WORD) * _RUN + piece * (GEMV.piece // PER_WORD)
    k += along(_RUN, 2, WORDS)
    for run in gl.static_range(0, PIECES * GEMV.piece // PER_WORD, _RUN):
        inside = (k + run < stride) & (expert >= 0)
        runs += (gl.load(values + k + run, inside, OTHER, eviction_policy="evict_first"),)

    _, expert, piece = places[1]
    k = start + (piece + along(PIECES, 2, SUMS)) * GEMV.piece
    scales += (expert * width + k) // GEMV.group * rows + _own_rows(rows, SUMS, GEMV)
    return runs, gl.load(scales, (k < width) & (expert >= 0), 0)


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
def _codes(words, dtype: gl.constexpr, GEMV: gl.constexpr):
    """Each word's codes as floats, on the new axes half and pair of `kernels.weights`."""
    if GEMV.format == "fp8":
        a, b, c, d = gl.inline_asm_elementwise(
            """{ .reg .b16 low, high; .reg .b32 first, second; mov.b32 {low, high}, $4;
                 cvt.rn.f16x2.e4m3x2 first, low; cvt.rn.f16x2.e4m3x2 second, high;
                 mov.b32 {$0, $1}, first; mov.b32 {$2, $3}, second; }""",
            "=h,=h,=h,=h,r", [words], (gl.int16, gl.int16, gl.int16, gl.int16),
            is_pure=True, pack=1,
        )  # fmt: skip
        codes = gl.join(gl.join(a, b), gl.join(c, d)).to(dtype, bitcast=True)
    else:
        even = gl.join(_raised(words, dtype), _raised(words >> 8, dtype))
        codes = gl.join(even, gl.join(_raised(words >> 4, dtype), _raised(words >> 12, dtype)))
    return codes


@gluon.jit
def _products(runs, inputs, SUMS: gl.constexpr, GEMV: gl.constexpr):
    """Codes times inputs `[warps, columns of a piece, pieces]` → `[warps, rows, pieces]`."""
    WARPS: gl.constexpr = gl.num_warps()
    EACH: gl.constexpr = PIECES // len(runs)  # pieces to a run
    PAIRS: gl.constexpr = columns_per_element(GEMV.format) // 2
    products = gl.zeros([WARPS, ROWS, PIECES], gl.float32, SUMS)
    for run in gl.static_range(len(runs)):
        # The axes: warp, row, thread, piece, word of the piece, half, pair.
        codes = _codes(runs[run], inputs.dtype, GEMV)
        codes = codes.reshape(WARPS, ROWS, 4, EACH, 4 // EACH, 2, PAIRS)
        codes = codes.permute(0, 3, 1, 4, 6, 2, 5).reshape(WARPS, EACH * ROWS, GEMV.piece)
        codes = gl.convert_layout(codes, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
        every = mma_v2(codes, inputs, gl.zeros([WARPS, EACH * ROWS, PIECES], gl.float32, SUMS))
        own = run * EACH + along(EACH * ROWS, 1, SUMS) // ROWS == along(PIECES, 2, SUMS)
        kept = gl.sum(gl.where(own, every, 0.0).reshape(WARPS, EACH, ROWS, PIECES), 1)
        products += gl.convert_layout(kept, SUMS, assert_trivial=True)
    return products


@gluon.jit
def _as_float16(inputs, SUMS: gl.constexpr):
    """Scale a warp's inputs by a power of two into float16's range. Also returns the inverse."""
    inputs = inputs.to(gl.float32)
    peak = gl.max(gl.max(gl.abs(inputs), 1, keep_dims=True), 2, keep_dims=True)
    shift = 127 + 14 - gl.maximum(peak.to(gl.int32, bitcast=True) >> 23, 32)
    inputs *= (127 + shift << 23).to(gl.float32, bitcast=True)
    shift = gl.convert_layout(shift, SUMS, assert_trivial=True)
    return inputs.to(gl.float16), (127 - shift << 23).to(gl.float32, bitcast=True)


@gluon.jit
def _multiply_pieces(source, place, start, runs, scales, GEMV: gl.constexpr):
    """The sums `[warps, rows, pieces]` of one step."""
    x, x_stride, columns = source
    pair, expert, piece = place
    dtype: gl.constexpr = x.dtype.element_ty
    SUMS: gl.constexpr = scales.type.layout
    INPUTS: gl.constexpr = piece.type.layout
    k = start + (piece + along(PIECES, 2, INPUTS)) * GEMV.piece + along(GEMV.piece, 1, INPUTS)
    inputs = gl.load(x + pair // GEMV.share * x_stride + k, (k < columns) & (expert >= 0), 0.0)
    if GEMV.format == "fp8":
        if dtype != gl.float16:  # the only type that FP8 converts to in one instruction
            inputs, inverse = _as_float16(inputs, SUMS)
            scales *= inverse
        sums = _products(runs, inputs, SUMS, GEMV) * scales
    else:
        ones = gl.full(
            [gl.num_warps(), ROWS, GEMV.piece], 1, dtype, gl.DotOperandLayout(0, SUMS, 2)
        )
        totals = mma_v2(ones, inputs, gl.zeros(scales.shape, gl.float32, SUMS))
        scale = scales.to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
        offset = (scales >> 16).to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
        MIDDLE: gl.constexpr = 8 + (128 if dtype == gl.bfloat16 else 1024)
        sums = (_products(runs, inputs, SUMS, GEMV) - MIDDLE * totals) * scale + totals * offset
    return sums


@gluon.jit
def hopper_gemv(
    x, values, scales, bias, out, experts, gains, shared,
    rows, columns, width, x_stride, shared_stride, GEMV: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    """The term of pair `p` is `x[p // share]` times `experts[p]`, and times `gains[p]`.

    A row of `out` is the sum of its `terms` and of `shared`.
    """
    pdl.begin_product(experts, gains, SM)
    EPILOGUE: gl.constexpr = GEMV.epilogue
    HEAD: gl.constexpr = GEMV.head
    WARPS: gl.constexpr = gl.num_warps()
    STEP: gl.constexpr = GEMV.warps * PIECES * GEMV.piece
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    places = _locate(experts, WORDS, GEMV), _locate(experts, SUMS, GEMV)
    place = _locate(experts, gl.DotOperandLayout(1, SUMS, 2), GEMV)
    source, matrix = (x, x_stride, columns), (values, scales, rows, width)
    words = width // columns_per_element(GEMV.format)
    take_turns(values, rows, words, gl.program_id(0), thread_numbers(), HEAD, SM)
    if HEAD.steps == 0:
        pdl.wait(SM)
    runs, factors = _load_pieces(matrix, places, 0, GEMV)
    pdl.wait(SM)

    pair, expert, piece = places[1]
    m, own = gl.program_id(1), _own_rows(rows, SUMS, GEMV)
    gain = 1.0 if gains is None else gl.load(gains + pair, expert >= 0, 0.0)
    if shared is not None:
        beside = gl.load(shared + m * shared_stride + own).to(gl.float32)
    if GEMV.once:
        sums = _multiply_pieces(source, place, 0, runs, factors, GEMV)
    else:
        sums = gl.zeros(factors.shape, gl.float32, SUMS)
        for start in range(0, width, STEP):
            following = _load_pieces(matrix, places, start + STEP, GEMV)
            sums += _multiply_pieces(source, place, start, runs, factors, GEMV)
            runs, factors = following
    sums = gl.sum(sums, 2, keep_dims=True)
    if bias is not None:
        sums += gl.where(piece == 0, gl.load(bias + expert * rows + own, expert >= 0, 0.0), 0.0)
    sums *= gain
    if shared is not None:
        sums += gl.where(along(WARPS, 0, SUMS) == 0, beside, 0.0)

    PAIRS: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [1, WARPS], [1, 0]))
    y = gl.convert_layout(gl.sum(gl.sum(sums, 2), 0), PAIRS)
    store_sums(y[None, :], out, m, 1, rows, EPILOGUE)

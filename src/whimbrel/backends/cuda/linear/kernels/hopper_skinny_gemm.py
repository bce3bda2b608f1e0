"""The GEMM for dense weights and up to 8 tokens on Hopper, in Gluon.

It reads memory as a GEMV does. A block has few rows and all their columns, which its warps share,
so no block waits for another. Weights go straight to the registers that the tensor cores read.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.cuda.kernels.head_start import take_turns
from whimbrel.backends.cuda.linear.kernels.hopper_gemv import (
    ROWS,
    along,
    store_sums,
    thread_numbers,
)
from whimbrel.backends.cuda.linear.kernels.products import weight_rows


@gluon.jit(do_not_specialize=["tokens"])
def hopper_skinny_gemm(
    x, values, bias, out, tokens, rows, columns, x_stride, EPILOGUE: gl.constexpr,
    TOKENS: gl.constexpr, STEP: gl.constexpr, HEAD: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    """`out = x · Wᵀ`."""
    pdl.release(SM)
    WARPS: gl.constexpr = gl.num_warps()
    PIECE: gl.constexpr = STEP // WARPS  # a warp's columns in a step
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 8)  # 16 bytes to a load
    INPUTS: gl.constexpr = gl.DotOperandLayout(1, SUMS, 8)
    first = gl.program_id(0) * ROWS
    n = weight_rows(first + along(ROWS, 1, WEIGHTS), rows, EPILOGUE).to(gl.int64)
    k = along(WARPS, 0, WEIGHTS) * PIECE + along(PIECE, 2, WEIGHTS)
    own = values + n * columns + k
    take_turns(values, rows, columns, gl.program_id(0), thread_numbers(), HEAD, SM)
    weights = gl.load(own, k < columns, 0.0, eviction_policy="evict_first")
    pdl.wait(SM)

    m = along(TOKENS, 2, INPUTS)
    j = along(WARPS, 0, INPUTS) * PIECE + along(PIECE, 1, INPUTS)
    x += m * x_stride + j
    sums = gl.zeros([WARPS, ROWS, TOKENS], gl.float32, SUMS)
    for start in range(0, columns, STEP):
        inputs = gl.load(x + start, (m < tokens) & (j < columns - start), 0.0)
        after = start + STEP
        following = gl.load(own + after, k < columns - after, 0.0, eviction_policy="evict_first")
        sums = mma_v2(weights, inputs, sums)
        weights = following

    TOTALS: gl.constexpr = gl.BlockedLayout([WARPS, 2, 1], [1, 8, 4], [1, 1, WARPS], [0, 1, 2])
    y = gl.sum(gl.convert_layout(sums, TOTALS), 0).permute(1, 0)
    if bias is not None:
        i = gl.arange(0, ROWS, gl.SliceLayout(0, y.type.layout))
        y += gl.load(bias + weight_rows(first + i, rows, EPILOGUE))[None, :]
    store_sums(y, out, 0, tokens, rows, EPILOGUE)

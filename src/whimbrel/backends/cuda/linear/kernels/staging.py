"""Lays out the inputs of Hopper's GEMM."""

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import float8, pdl


@triton.jit
def stage_inputs(
    x, x_scales, out, scales, table, order, columns, width, x_stride,
    SHARE: tl.constexpr, TILE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """Copies rows of `x` to `out` `[rows, width]`, filled up with zeros.

    With `scales` `[rows]`, they are rounded to FP8, and their columns get the order of FP8 weights.
    With `x_scales`, that was done to `x` already.
    With a `table` from `group_by_expert`, `out` has `TILE` rows for each tile, and only those in
    use are written. They come from the same rows of `x`, or from `x[order // SHARE]`.
    """
    pdl.follow(SM)
    first, i = tl.program_id(0).to(tl.int64) * BLOCK_M, tl.arange(0, BLOCK_M)[:, None]
    source, live = first + i, i >= 0
    if table is not None:
        entry = table + first // TILE * 3
        pair, end = tl.load(entry + 1) + first % TILE, tl.load(entry + 2)
        if pair >= end:
            return
        live = pair + i < end
        if order is not None:
            source = tl.load(order + pair + i, live, 0).to(tl.int64) // SHARE
    k = tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + source * x_stride + k, live & (k < columns), 0)
    if x_scales is not None:
        tl.store(scales + first + i, tl.load(x_scales + source, live), live)
    elif scales is not None:
        values = values.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-10) * (1 / float8.LARGEST)
        tl.store(scales + first + i, scale, live)
        values = float8.narrow(values * tl.div_rn(1.0, scale), SM)
        values = values.reshape(BLOCK_M, BLOCK // 64, 8, 4, 2).permute(0, 1, 3, 2, 4)
    tl.store(out + (first + i) * width + k, values.reshape(BLOCK_M, BLOCK), live & (k < width))

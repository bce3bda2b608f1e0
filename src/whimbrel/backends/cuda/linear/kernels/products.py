"""Triton's GEMV and GEMM, `x · Wᵀ`, for linear layers and for experts.

A gated matrix holds its gate rows and then its up rows. A block reads them alternately, so that it
can apply the activation itself.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import epilogue, pdl
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.kernels.head_start import HeadStart, take_turns
from whimbrel.backends.cuda.linear.kernels.weights import columns_per_element, load_weights
from whimbrel.backends.cuda.tensor import piece

_MOST_THREADS = tl.constexpr(256)  # of a block


@triton.jit
def weight_rows(i, rows, EPILOGUE: tl.constexpr):
    """The weight rows for a block's places `i`. Places past the end repeat the last row."""
    if EPILOGUE.activation is not None:
        i = i // 2 + i % 2 * (rows // 2)
    return tl.minimum(i, rows - 1)


@triton.jit
def _store(y, out, m, live, block, rows, EPILOGUE: tl.constexpr):
    """Apply the epilogue to one block's sums `y` `[tokens, rows]`, and store them."""
    y = epilogue.apply(y, EPILOGUE)
    if EPILOGUE.activation is not None:
        rows //= 2
    n = block * y.shape[1] + tl.arange(0, y.shape[1])
    pointers = out + m[:, None].to(tl.int64) * rows + n[None, :]
    tl.store(pointers, y, live[:, None] & (n < rows)[None, :])


@triton.jit
def compute_here(sums):
    """Return float32 `sums` unchanged. NVIDIA's compiler cannot put them off past this use."""
    return tl.inline_asm_elementwise("", "=r,0", [sums], tl.float32, is_pure=False, pack=1)


@triton.jit
def _load_once(pointers, inside):
    """Load weights that L2 need not keep."""
    return tl.load(pointers, inside, 0.0, eviction_policy="evict_first")


@dataclass(frozen=True)
class DenseGemv:
    """The settings that `gemv` is compiled for."""

    rows: int  # of a block
    step: int  # columns
    steps: int
    share: int  # pairs to a row of `x`
    terms: int  # pairs to a row of `out`
    slots: int  # the power of two that holds them
    epilogue: Epilogue
    head: HeadStart


@triton.jit
def gemv(
    x, values, bias, out, experts, gains, shared, rows, columns, x_stride, shared_stride,
    GEMV: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The GEMV for dense weights. The term of pair `p` is `x[p // share]` times `experts[p]`.

    A row of `out` is the sum of its terms times their `gains`, and of `shared`. No block waits for
    another. Tiles are `[terms, rows, columns]`.
    """
    pdl.begin_product(experts, gains, SM)
    EPILOGUE: tl.constexpr = GEMV.epilogue
    STEP: tl.constexpr = GEMV.step
    STEPS: tl.constexpr = GEMV.steps
    HEAD: tl.constexpr = GEMV.head
    EARLY: tl.constexpr = HEAD.steps
    block, m = tl.program_id(0), tl.program_id(1)
    own = weight_rows(block * GEMV.rows + tl.arange(0, GEMV.rows), rows, EPILOGUE)
    slot, k = tl.arange(0, GEMV.slots)[:, None, None], tl.arange(0, STEP)[None, None, :]
    n, pair, live = own[None, :, None].to(tl.int64), m * GEMV.terms + slot, slot < GEMV.terms
    if experts is not None:
        expert = tl.load(experts + pair, live, -1)
        n, live = n + expert * rows, expert >= 0
    take_turns(values, rows, columns, block, tl.arange(0, _MOST_THREADS), HEAD, SM)
    values += n * columns + k
    early = ()
    for step in tl.static_range(EARLY):
        inside = live if step + 1 < STEPS else live & (k < columns - step * STEP)
        early += (_load_once(values + step * STEP, inside),)
    pdl.wait(SM)

    x += pair // GEMV.share * x_stride + k
    gain = 1.0 if gains is None else tl.load(gains + pair, live, 0.0)
    sums = tl.zeros((values.shape[0], values.shape[1], STEP // 8), tl.float32)
    for step in tl.static_range(STEPS):
        inside = live if step + 1 < STEPS else live & (k < columns - step * STEP)
        inputs = tl.load(x + step * STEP, inside, 0.0).to(tl.float32) * gain
        weights = early[step] if step < EARLY else _load_once(values + step * STEP, inside)
        products = weights.to(tl.float32) * inputs
        runs = products.reshape(sums.shape[0], sums.shape[1], STEP // 8, 8)  # one thread's each
        sums += tl.sum(runs, 3)
        if SM > 0:  # any later, a long row would be in registers all at once
            sums = compute_here(sums)
    y = tl.sum(sums, 2, keep_dims=True)
    if bias is not None:
        y += tl.load(bias + n, live, 0.0) * gain
    y = tl.ravel(tl.sum(y, 0))
    if shared is not None:
        y += tl.load(shared + m * shared_stride + own)
    token = m + tl.arange(0, 1)
    _store(y[None, :], out, token, token >= 0, block, rows, EPILOGUE)


@triton.jit
def _prefetch_rows(
    values, scales, span, rows, width,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, EPILOGUE: tl.constexpr, BLOCK_N: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """Prefetch into L2 the first line of each of a block's rows, and their first scales."""
    place, start, end = span
    PER_WORD: tl.constexpr = columns_per_element(FORMAT)
    lane = tl.arange(0, _MOST_THREADS)
    row = weight_rows(place + lane, rows, EPILOGUE).to(tl.int64)
    size = (end - start) // PER_WORD * (values.dtype.element_ty.primitive_bitwidth // 8)
    size = tl.where(lane < BLOCK_N, tl.minimum(size, 128), 0)
    pdl.prefetch(values + (row * width + start) // PER_WORD, size, SM)
    if FORMAT != "dense":
        row = weight_rows(place + lane % 16 * (BLOCK_N // 16) + lane % 2, rows, EPILOGUE)
        group = tl.minimum(start // GROUP + lane // 16, end // GROUP - 1)
        pdl.touch(scales + group * rows + row, SM)


@triton.jit
def await_product(sums, SM: tl.constexpr):
    """Return `sums` unchanged, once the `wgmma` that makes them has ended.

    Hopper's tensor cores read dequantised weights from registers, some time after they are started.
    Triton leaves a loop's `wgmma` running into the next step, whose weights go into those same
    registers. A use of the sums within the step makes it wait, and costs no instruction.
    """
    return compute_here(sums) if SM == 90 else sums


@triton.jit(do_not_specialize=["tokens", "splits"])
def gemm(
    x, values, scales, offsets, outer_scales, bias, out, partials, counters, tiles, order,
    tokens, rows, columns, width, x_stride, splits,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, LEVELS: tl.constexpr, SHARE: tl.constexpr,
    EPILOGUE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The GEMM for any format. Weights are the left operand, so a few tokens waste little.

    With `tiles` and `order` from `group_by_expert`, output `m` is `x[m // SHARE]` times its expert.
    """
    pdl.release(SM)
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    steps = tl.cdiv(width, BLOCK_K)
    first, last = split * steps // splits, (split + 1) * steps // splits
    PER_WORD: tl.constexpr = columns_per_element(FORMAT)
    if tiles is None:
        token_tiles = tl.cdiv(tokens, BLOCK_M)
        block = tile // token_tiles
        m = tile % token_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
        live = m < tokens
        if EVEN:
            span = block * BLOCK_N, first * BLOCK_K, last * BLOCK_K
            _prefetch_rows(values, scales, span, rows, width, FORMAT, GROUP, EPILOGUE, BLOCK_N, SM)
        pdl.wait(SM)
    else:
        pdl.wait(SM)
        row_blocks = tl.cdiv(rows, BLOCK_N)
        block = tile % row_blocks
        entry = tiles + tile // row_blocks * 3
        expert, begin, end = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
        if begin >= end:
            return
        live = begin + tl.arange(0, BLOCK_M) < end
        m = tl.load(order + begin + tl.arange(0, BLOCK_M), live, 0)
        if FORMAT == "dense":
            values += expert * rows * width
        else:
            values += expert * rows * tl.multiple_of(width // PER_WORD, 16)
            scales += expert * rows * (width // GROUP)
        if offsets is not None:
            offsets += expert * rows * (width // GROUP)
        if outer_scales is not None:
            outer_scales += expert * rows
        if bias is not None:
            bias += expert * rows

    dtype: tl.constexpr = x.dtype.element_ty
    n = weight_rows(block * BLOCK_N + tl.arange(0, BLOCK_N), rows, EPILOGUE)
    k = tl.arange(0, BLOCK_K)[None, :]
    x += (m // SHARE)[:, None].to(tl.int64) * x_stride + k
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(first, last):
        start = step * BLOCK_K
        weights = load_weights(
            values, scales, offsets, n, start, rows, width, dtype,
            FORMAT, GROUP, LEVELS, BLOCK_K, EVEN, SM,
        )  # fmt: skip
        inside = live[:, None] if EVEN else live[:, None] & (k < columns - start)
        inputs = tl.load(x + start, inside, 0.0)
        sums = tl.dot(weights, inputs.T, sums, input_precision="ieee")
        if FORMAT != "dense":
            sums = await_product(sums, SM)

    y = sums.T
    if tiles is None and splits > 1:
        # The last block to finish adds all the parts, in an order that timing cannot change.
        place = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        parts = partials + tile * splits * (BLOCK_M * BLOCK_N) + place
        tl.store(parts + split * BLOCK_M * BLOCK_N, y, live[:, None])
        tl.debug_barrier()
        if tl.atomic_add(counters + tile, 1, sem="acq_rel") != splits - 1:
            return
        tl.store(counters + tile, 0)
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        TOGETHER: tl.constexpr = 8 if BLOCK_M <= 16 else 4 if BLOCK_M == 32 else 1
        for some in range(0, splits, TOGETHER):
            for i in tl.static_range(TOGETHER):
                part = parts + (some + i) * (BLOCK_M * BLOCK_N)
                y += tl.load(part, live[:, None] & (some + i < splits), 0.0, cache_modifier=".cg")
    if outer_scales is not None:
        y *= tl.load(outer_scales + n)[None, :]
    if bias is not None:
        y += tl.load(bias + n)[None, :]
    _store(y, out, m, live, block, rows, EPILOGUE)


@triton.jit
def reorder(
    x, orders, experts, out, x_stride, width,
    SHARE: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Row `m` of `out` is `x[m // SHARE]`, its columns in the order that `experts[m]` wants."""
    pdl.follow(SM)
    row, i = piece(width, BLOCK)
    if experts is not None:
        orders += tl.maximum(tl.load(experts + row), 0) * width
    x += row // SHARE * x_stride + tl.load(orders + i, i < width, 0)
    tl.store(out + row * width + i, tl.load(x), i < width)

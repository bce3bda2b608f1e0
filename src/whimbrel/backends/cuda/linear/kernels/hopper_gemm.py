"""Hopper's GEMM, in Gluon, for linear layers and for experts.

It is a persistent kernel with specialised warps. One warp copies weights to shared memory, and one
copies inputs. Each consumer, a warpgroup, multiplies two halves of 64 rows by the tile's tokens; in
a gated matrix these are gate rows and their up rows. A consumer waits for its products at every
step. Two share an SM, so one dequantises while the other multiplies.

Each stage of the buffers has two barriers: `full` flips when its copies have landed, and `free`
when the consumers are done with it.

Tiles that cannot fill a wave of blocks are split by columns. The last block to finish such a tile
adds its parts, in an order that timing cannot change.
"""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from whimbrel.backends.cuda.kernels import epilogue, pdl
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.kernels.hopper_copies import buffers_for, copy_block, new_barriers
from whimbrel.backends.cuda.linear.kernels import weights
from whimbrel.backends.cuda.linear.kernels.products import compute_here

HALF = gl.constexpr(64)  # rows: those of the matrix instruction
_SM = gl.constexpr(90)
_BAND = gl.constexpr(32)  # tiles of tokens that run side by side, and share one read of weights
_PART = gl.constexpr(64)  # tokens whose sums pass through shared memory at a time
_STORED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes to a store


@dataclass(frozen=True)
class Gemm:
    """The settings that the kernel is compiled for."""

    format: str
    tokens: int  # of a tile
    consumers: int
    stages: int
    epilogue: Epilogue


@gluon.jit
def _locate(job, sizes, table, GEMM: gl.constexpr):
    """A job's range of steps, which may be empty, and its tile's place.

    The first jobs are `splits` for each of the `split_tiles`, and the rest are whole tiles. A place
    is a block of rows, an expert, a first row of `x`, and a range of tokens or of sorted pairs.
    """
    _, split_tiles, splits, steps, row_blocks, tokens = sizes
    tile, first, last = job - split_tiles * (splits - 1), 0, steps
    if job < split_tiles * splits:
        tile, part = job // splits, job % splits
        first, last = part * steps // splits, (part + 1) * steps // splits
    if table is None:
        band, within = tile // (_BAND * row_blocks) * _BAND, tile % (_BAND * row_blocks)
        width = gl.minimum(gl.cdiv(tokens, GEMM.tokens) - band, _BAND)
        row_block, token = within // width, (band + within % width) * GEMM.tokens
        expert, begin, end = 0, token, tokens
    else:
        row_block, token = tile % row_blocks, tile // row_blocks * GEMM.tokens
        entry = table + tile // row_blocks * 3
        expert, begin, end = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        last = gl.where(begin < end, last, first)
    return first, last, (row_block, expert, token, begin, end)


@gluon.jit
def _first_row(place, rows, HALF_INDEX: gl.constexpr, GEMM: gl.constexpr):
    """The first row of one of a tile's halves. Consumer `c` has the halves `2c` and `2c + 1`."""
    half = 2 * GEMM.consumers * place[0] + HALF_INDEX
    if GEMM.epilogue.activation is None:
        row = half * HALF
    else:
        row = half // 2 * HALF + HALF_INDEX % 2 * (rows // 2)
    return row


@gluon.jit
def _claim_stage(barriers, count, SIZE: gl.constexpr, GEMM: gl.constexpr):
    """The stage for step `count`, once it is free, and the barrier that awaits `SIZE` bytes."""
    full, free = barriers
    stage = count % GEMM.stages
    mbarrier.wait(free.index(stage), count // GEMM.stages & 1 ^ 1)
    mbarrier.expect(full.index(stage), SIZE)
    return stage, full.index(stage)


@gluon.jit
def _copy_weights(sources, buffers, barriers, sizes, table, rows, GEMM: gl.constexpr):
    """The producer of weights. No kernel writes them, so it starts before the last one ends."""
    values, scales, offsets = sources
    HALVES: gl.constexpr = 2 * GEMM.consumers
    SCALES: gl.constexpr = 0 if scales is None else scales.block_type.nbytes
    SIZE: gl.constexpr = values.block_type.nbytes + SCALES * (1 if offsets is None else 2)
    if table is not None:
        pdl.wait(_SM)
    count = 0
    for job in range(gl.program_id(0), sizes[0], gl.num_programs(0)):
        first, last, place = _locate(job, sizes, table, GEMM)
        expert, steps = place[1], sizes[3]
        for step in range(first, last):
            stage, landed = _claim_stage(barriers, count, HALVES * SIZE, GEMM)
            for half in gl.static_range(HALVES):
                row, slot = _first_row(place, rows, half, GEMM), stage * HALVES + half
                corner = [expert * rows + row, step * values.block_shape[1]]
                copy_block(values, corner, landed, buffers[0].index(slot))
                if scales is not None:
                    corner = [(expert * steps + step) * scales.block_shape[0], row]
                    copy_block(scales, corner, landed, buffers[1].index(slot))
                if offsets is not None:
                    copy_block(offsets, corner, landed, buffers[2].index(slot))
            count += 1


@gluon.jit
def _copy_inputs(x, buffers, barriers, sizes, table, GEMM: gl.constexpr):
    SIZE: gl.constexpr = x.block_type.nbytes
    pdl.wait(_SM)
    count = 0
    for job in range(gl.program_id(0), sizes[0], gl.num_programs(0)):
        first, last, place = _locate(job, sizes, table, GEMM)
        for step in range(first, last):
            stage, landed = _claim_stage(barriers, count, SIZE, GEMM)
            copy_block(x, [place[2], step * x.block_shape[1]], landed, buffers.index(stage))
            count += 1


@gluon.constexpr_function
def _words_layout(words):
    """The layout in which a thread has four words of each run of 16, in its `wgmma` rows."""
    runs = [[0, 1 << bit] for bit in range(4, words.bit_length() - 1)]
    lanes = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    registers, warps = [[0, 1], [0, 2], [8, 0], *runs], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [HALF.value, words])


@gluon.jit
def _load_factors(buffer, words):
    """`[groups, 64]` in shared memory → `[64, groups, 1]`, beside `words`.

    Triton 3.6 misreads a transposed view of an unswizzled buffer, so registers are transposed.
    """
    factors = buffer.load(gl.SliceLayout(2, words.permute(1, 0, 2).type.layout)).permute(1, 0)
    factors = gl.convert_layout(factors, gl.SliceLayout(2, words.type.layout), assert_trivial=True)
    return factors[:, :, None]


@gluon.jit
def _widened(buffers, slot, sums, dtype: gl.constexpr, GEMM: gl.constexpr):
    """Dequantise one half's weights `[64, columns]`, as a register operand of `wgmma`."""
    FORMAT: gl.constexpr = GEMM.format
    values, scales, offsets = buffers
    words = values.index(slot).load(_words_layout(values.shape[2]))
    words = weights.by_group(words, scales.shape[1])
    scale = _load_factors(scales.index(slot), words)
    offset = offsets if offsets is None else _load_factors(offsets.index(slot), words)
    tile = weights.widen(words, scale, offset, dtype, FORMAT, _SM)
    return gl.convert_layout(tile, gl.DotOperandLayout(0, sums.type.layout, 2), assert_trivial=True)


@gluon.jit
def _await_stage(barriers, count, GEMM: gl.constexpr, wanted=True):
    mbarrier.wait(barriers[0].index(count % GEMM.stages), count // GEMM.stages & 1, pred=wanted)


@gluon.jit
def _operands(x, count, CONSUMER: gl.constexpr, GEMM: gl.constexpr):
    """The slot of a consumer's first half in step `count`, and the inputs `[columns, tokens]`."""
    stage = count % GEMM.stages
    return 2 * (stage * GEMM.consumers + CONSUMER), x.index(stage).permute((1, 0))


@gluon.jit
def _sum_steps(low, high, shared, done, steps, CONSUMER: gl.constexpr, GEMM: gl.constexpr):
    """Add the products of so many `steps` to the sums `[64, tokens]` of both halves.

    `done` must not be a bound of the loop: Triton 3.6 would then lose the caller's count.
    """
    matrix, x, barriers = shared
    for step in range(steps):
        count = done + step
        _await_stage(barriers, count, GEMM)
        slot, inputs = _operands(x, count, CONSUMER, GEMM)
        if matrix[1] is None:
            first = warpgroup_mma(matrix[0].index(slot), inputs, low, is_async=True)
            second = warpgroup_mma(matrix[0].index(slot + 1), inputs, high, is_async=True)
            low, high = warpgroup_mma_wait(0, [first, second])
        else:
            a = _widened(matrix, slot, low, inputs.dtype, GEMM)
            first = warpgroup_mma(a, inputs, low, is_async=True)
            b = _widened(matrix, slot + 1, high, inputs.dtype, GEMM)
            second = warpgroup_mma(b, inputs, high, is_async=True)
            low, high, a, b = warpgroup_mma_wait(0, [first, second, a, b])
        mbarrier.arrive(barriers[1].index(count % GEMM.stages))
    return low, high


@gluon.jit
def _free_scaled_stage(barriers, count, GEMM: gl.constexpr):
    # The tensor cores can starve the loads of scales, and a barrier does not hold a copy back until
    # they have ended. Without the fence, they now and then read the scales of the stage's next use.
    fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(barriers[1].index(count % GEMM.stages))


@gluon.jit
def _sum_scaled_steps(low, high, shared, done, steps, CONSUMER: gl.constexpr, GEMM: gl.constexpr):
    """The same for FP8 inputs, and weights that have new scales at every step.

    Scaling takes most of the time that the other consumer's product leaves. So a step frees the
    previous stage and awaits the next while its own products run.
    """
    gl.static_assert(GEMM.stages > 1)
    matrix, x, barriers = shared
    values, scales, _ = matrix
    ROWS: gl.constexpr = gl.SliceLayout(1, low.type.layout)
    zero = gl.zeros_like(low)
    _await_stage(barriers, done, GEMM)
    for step in range(steps):
        count = done + step
        slot, inputs = _operands(x, count, CONSUMER, GEMM)
        pending = warpgroup_mma(values.index(slot), inputs, zero, use_acc=False, is_async=True)
        low_scale = scales.index(slot).reshape([HALF]).load(ROWS)
        high_scale = scales.index(slot + 1).reshape([HALF]).load(ROWS)
        if step > 0:  # with a predicate in place of this branch, long products take 8% longer
            _free_scaled_stage(barriers, count - 1, GEMM)
        low += warpgroup_mma_wait(0, [pending]) * low_scale[:, None]
        low = compute_here(low)  # any later, two products would be in registers at once
        pending = warpgroup_mma(values.index(slot + 1), inputs, zero, use_acc=False, is_async=True)
        _await_stage(barriers, count + 1, GEMM, step + 1 < steps)
        high += warpgroup_mma_wait(0, [pending]) * high_scale[:, None]
    _free_scaled_stage(barriers, done + steps - 1, GEMM)
    return low, high


@gluon.jit
def _join_parts(low, high, job, splits, scratch, CONSUMER: gl.constexpr, GEMM: gl.constexpr):
    """Store this job's part of a split tile. The last job to finish gets the whole sums."""
    partials, counters = scratch
    TOKENS: gl.constexpr = low.shape[1]
    SIZE: gl.constexpr = HALF * TOKENS
    STRIDE: gl.constexpr = GEMM.consumers * 2 * SIZE
    row = gl.arange(0, HALF, gl.SliceLayout(1, low.type.layout))[:, None]
    token = gl.arange(0, TOKENS, gl.SliceLayout(0, low.type.layout))[None, :]
    # In this order, the pairs that a warp's threads hold lie side by side.
    place = token // 8 * (8 * HALF) + row * 8 + token % 8
    parts = partials + job // splits * splits * STRIDE + CONSUMER * 2 * SIZE + place
    gl.store(parts + job % splits * STRIDE, low)
    gl.store(parts + job % splits * STRIDE + SIZE, high)
    tl.debug_barrier()

    counter = counters + job // splits * GEMM.consumers + CONSUMER
    is_last = gl.atomic_add(counter, 1, sem="acq_rel") == splits - 1
    if is_last:
        gl.store(counter, 0)
        low, high = gl.zeros_like(low), gl.zeros_like(high)
        TOGETHER: gl.constexpr = 128 // TOKENS  # parts whose loads are in flight at once
        for some in range(0, splits, TOGETHER):
            for i in gl.static_range(TOGETHER):
                part, exists = parts + (some + i) * STRIDE, some + i < splits
                low += gl.load(part, exists, 0.0, cache_modifier=".cg")
                high += gl.load(part + SIZE, exists, 0.0, cache_modifier=".cg")
    return low, high, is_last


@gluon.jit
def _complete(sums, terms, first_row, rows, place):
    """Applies the scales of whole rows and tokens, and the bias."""
    x_scales, row_scales, scale_stride, bias = terms
    _, expert, token, begin, end = place
    n = first_row + gl.arange(0, HALF, gl.SliceLayout(1, sums.type.layout))
    if x_scales is not None:
        i = gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))
        sums *= gl.load(x_scales + token + i, begin + i < end, 0.0)[None, :]
    if row_scales is not None:
        sums *= gl.load(row_scales + expert * scale_stride + n, n < rows, 0.0)[:, None]
    if bias is not None:
        sums += gl.load(bias + expert * rows + n, n < rows, 0.0)[:, None]
    return sums


@gluon.jit
def _targets(order, place, TOKENS: gl.constexpr, PART: gl.constexpr, LAYOUT: gl.constexpr):
    """Each token's row of the output, or −1 if it is padding, as a tuple of `[PART, 1]`."""
    _, _, token, begin, end = place
    targets = ()
    for first in gl.static_range(0, TOKENS, PART):
        i = first + gl.arange(0, PART, gl.SliceLayout(1, LAYOUT))[:, None]
        if order is None:
            targets += (gl.where(begin + i < end, token + i, -1),)
        else:
            targets += (gl.load(order + begin + i, begin + i < end, -1),)
    return targets


@gluon.jit
def _store(sums, out, buffer, targets, first_row, width):
    """Store `sums` `[64, tokens]` into `out` `[tokens, width]`, through a `buffer` if given.

    `convert_layout` would transpose them too, but in eight rounds that each wait at two barriers.
    """
    y = sums.to(out.dtype.element_ty).permute(1, 0)
    parts = (y,) if len(targets) == 1 else gl.split(y.reshape(2, _PART, HALF).permute(1, 2, 0))
    n = first_row + gl.arange(0, HALF, gl.SliceLayout(0, targets[0].type.layout))[None, :]
    for part in gl.static_range(len(targets)):
        m, values = targets[part], parts[part]
        if buffer is not None:
            buffer.store(values)
            values = buffer.load(_STORED)
        gl.store(out + m.to(gl.int64) * width + n, values, (m >= 0) & (n < width))


@gluon.jit
def _write(low, high, outputs, rows, place, CONSUMER: gl.constexpr, GEMM: gl.constexpr):
    EPILOGUE: gl.constexpr = GEMM.epilogue
    TOKENS: gl.constexpr = GEMM.tokens
    out, buffers, order, terms = outputs
    if buffers is None:
        buffer: gl.constexpr = None
        BY_TOKEN: gl.constexpr = low.permute(1, 0).type.layout
        targets = _targets(order, place, TOKENS, TOKENS, BY_TOKEN)
    else:
        buffer = buffers.index(CONSUMER)
        targets = _targets(order, place, TOKENS, buffer.shape[0], _STORED)
    low_row = _first_row(place, rows, 2 * CONSUMER, GEMM)
    high_row = _first_row(place, rows, 2 * CONSUMER + 1, GEMM)
    low = _complete(low, terms, low_row, rows, place)
    high = _complete(high, terms, high_row, rows, place)
    if EPILOGUE.activation is None:
        _store(epilogue.apply(low, EPILOGUE), out, buffer, targets, low_row, rows)
        _store(epilogue.apply(high, EPILOGUE), out, buffer, targets, high_row, rows)
    else:
        _store(epilogue.activate(low, high, EPILOGUE), out, buffer, targets, low_row, rows // 2)


@gluon.jit
def _output_buffers(out, GEMM: gl.constexpr):
    """Shared memory in which each consumer transposes its sums."""
    SHAPE: gl.constexpr = [GEMM.consumers, min(GEMM.tokens, _PART), HALF]
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    return gl.allocate_shared_memory(out.dtype.element_ty, SHAPE, LAYOUT)


@gluon.jit
def _consume(shared, sizes, table, outputs, scratch, rows, INDEX: gl.constexpr, GEMM: gl.constexpr):
    matrix, x, _ = shared
    TOKENS: gl.constexpr = GEMM.tokens
    DEPTH: gl.constexpr = 256 // x.dtype.primitive_bitwidth
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, DEPTH])
    pdl.wait(_SM)
    count = 0
    for job in range(gl.program_id(0), sizes[0], gl.num_programs(0)):
        first, last, place = _locate(job, sizes, table, GEMM)
        if first < last:
            low = gl.zeros([HALF, TOKENS], gl.float32, SUMS)
            high = gl.zeros([HALF, TOKENS], gl.float32, SUMS)
            if x.dtype == gl.float8e4nv and matrix[1] is not None:
                low, high = _sum_scaled_steps(low, high, shared, count, last - first, INDEX, GEMM)
            else:
                low, high = _sum_steps(low, high, shared, count, last - first, INDEX, GEMM)
            count += last - first
            is_whole = last - first == sizes[3]
            if table is None:  # noqa: SIM102 (known when compiling, as the next test is not)
                if not is_whole:
                    low, high, is_whole = _join_parts(
                        low, high, job, sizes[2], scratch, INDEX, GEMM
                    )
            if is_whole:
                _write(low, high, outputs, rows, place, INDEX, GEMM)


@gluon.jit(
    do_not_specialize=[
        "jobs", "split_tiles", "splits", "steps", "row_blocks", "tokens", "scale_stride"
    ]
)  # fmt: skip
def hopper_gemm(
    x, values, scales, offsets, x_scales, row_scales, bias, out, partials, counters, table, order,
    jobs, split_tiles, splits, steps, row_blocks, tokens, rows, scale_stride,
    GEMM: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    """`out = x · Wᵀ`. The first four arguments are TMA descriptors.

    Their blocks are one step of a tile's tokens, or of one half. Dense weights have no `scales`.
    FP8 inputs come with `x_scales` `[tokens]`, and may come with `row_scales` `[experts, rows]` in
    place of `scales`. With a `table` from `group_by_expert`, `x` has the rows of its tiles one
    after another, and so has `out`, unless an `order` says where they go.
    """
    pdl.release(SM)
    STAGES: gl.constexpr = GEMM.stages
    SLOTS: gl.constexpr = 2 * GEMM.consumers * STAGES
    matrix = (
        buffers_for(values, SLOTS),
        scales if scales is None else buffers_for(scales, SLOTS),
        offsets if offsets is None else buffers_for(offsets, SLOTS),
    )
    inputs = buffers_for(x, STAGES)
    barriers = new_barriers(STAGES, 2), new_barriers(STAGES, GEMM.consumers)  # full and free
    fence_async_shared()

    sources, scratch = (values, scales, offsets), (partials, counters)
    sizes, shared = (
        (jobs, split_tiles, splits, steps, row_blocks, tokens),
        (matrix, inputs, barriers),
    )
    IS_DIRECT: gl.constexpr = out.dtype.element_ty == gl.float32  # it fills sectors as it lies
    terms = x_scales, row_scales, scale_stride, bias
    outputs = out, None if IS_DIRECT else _output_buffers(out, GEMM), order, terms
    if GEMM.consumers == 1:
        gl.warp_specialize(
            [
                (_consume, (shared, sizes, table, outputs, scratch, rows, gl.constexpr(0), GEMM)),
                (_copy_weights, (sources, matrix, barriers, sizes, table, rows, GEMM)),
                (_copy_inputs, (x, inputs, barriers, sizes, table, GEMM)),
            ],
            [1, 1],
            [24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, sizes, table, outputs, scratch, rows, gl.constexpr(0), GEMM)),
                (_consume, (shared, sizes, table, outputs, scratch, rows, gl.constexpr(1), GEMM)),
                (_copy_weights, (sources, matrix, barriers, sizes, table, rows, GEMM)),
                (_copy_inputs, (x, inputs, barriers, sizes, table, GEMM)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )

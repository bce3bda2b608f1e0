"""`chunked.chunked_scan` for Hopper, in Gluon.

One warp copies each chunk's operands to shared memory. A warpgroup keeps 64 rows of one head's
state in registers, and scales one product while the tensor cores run the next.

Each stage of the buffers has two barriers: `full` flips when its copies have landed, and `free`
when the warpgroup is done with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from whimbrel.backends.cuda.attention.kernels.hopper_attention import as_operand, clear_unwritten
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.cuda.kernels.hopper_copies import buffers_for, copy_block, new_barriers
from whimbrel.backends.cuda.recurrent.kernels.chunked import CHUNK, FACTORS
from whimbrel.backends.cuda.recurrent.kernels.stepwise import locate

ROWS = gl.constexpr(64)  # of the state: those of the matrix instruction
_STAGES = gl.constexpr(3)
_TOKENS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHUNK.value, 16]))
_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _copy(sources, buffers, barriers, place, MIXER: gl.constexpr):
    q, k, v, solves, scores, factors = sources
    full, free = barriers
    begin, count, first_tile, head, first_row = place
    SQUARES: gl.constexpr = (2 if solves is None else 3) * scores.block_type.nbytes  # with `v`
    SIZE: gl.constexpr = 2 * k.block_type.nbytes + SQUARES + FACTORS * factors.block_type.nbytes
    key = head // MIXER.group * MIXER.key_dim
    for chunk in range(gl.cdiv(count, CHUNK)):
        stage, token = chunk % _STAGES, begin + chunk * CHUNK
        index, landed = (first_tile + chunk) * MIXER.heads + head, full.index(stage)
        mbarrier.wait(free.index(stage), chunk // _STAGES & 1 ^ 1)
        mbarrier.expect(landed, SIZE)
        copy_block(q, [token, key], landed, buffers[0].index(stage))
        copy_block(k, [token, key], landed, buffers[1].index(stage))
        copy_block(v, [token, head * MIXER.value_dim + first_row], landed, buffers[2].index(stage))
        if solves is not None:
            copy_block(solves, [index * CHUNK, 0], landed, buffers[3].index(stage))
        copy_block(scores, [index * CHUNK, 0], landed, buffers[4].index(stage))
        for i in gl.static_range(FACTORS):
            vector = buffers[5].index(stage * FACTORS + i)
            copy_block(factors, [index * FACTORS + i, 0], landed, vector)


@gluon.jit
def _factors(buffers, stage, INDEX: gl.constexpr, LAYOUT: gl.constexpr):
    return buffers[5].index(stage * FACTORS + INDEX).reshape([CHUNK]).load(LAYOUT)


@gluon.jit
def _step(s, buffers, stage, skip, out, live, WIDTH: gl.constexpr):
    """Run one chunk, and return the new state. `out` points at its outputs `[rows, tokens]`."""
    BY_TOKEN: gl.constexpr = gl.SliceLayout(0, _TOKENS)
    dtype: gl.constexpr = out.dtype.element_ty
    q, k, v = buffers[0].index(stage), buffers[1].index(stage), buffers[2].index(stage)
    clear_unwritten(k, live, _LINES)  # another request's rows
    clear_unwritten(v, live, _LINES)
    zero = gl.zeros([ROWS, CHUNK], gl.float32, _TOKENS)
    before = as_operand(s, zero, dtype)
    s *= _factors(buffers, stage, 3, gl.SliceLayout(1, s.type.layout))[:, None]
    if skip is None:
        recalled = warpgroup_mma(before, k.permute((1, 0)), zero, use_acc=False, is_async=True)
    y = warpgroup_mma(before, q.permute((1, 0)), zero, use_acc=False, is_async=True)
    u = v.permute((1, 0)).load(_TOKENS).to(gl.float32)
    if skip is None:
        k_factors = _factors(buffers, stage, 0, BY_TOKEN)[None, :]
        error = as_operand(u - warpgroup_mma_wait(1, [recalled]) * k_factors, zero, dtype)
        solve = buffers[3].index(stage).permute((1, 0))
        u = warpgroup_mma(error, solve, zero, use_acc=False, is_async=True)
        y, before = warpgroup_mma_wait(1, [y, before])
        y *= _factors(buffers, stage, 1, BY_TOKEN)[None, :]
        u, error = warpgroup_mma_wait(0, [u, error])
    else:
        y, before = warpgroup_mma_wait(0, [y, before])
        y = y * _factors(buffers, stage, 1, BY_TOKEN)[None, :] + skip * u

    update = as_operand(u, zero, dtype)
    y = warpgroup_mma(update, buffers[4].index(stage).permute((1, 0)), y, is_async=True)
    kept = as_operand(u * _factors(buffers, stage, 2, BY_TOKEN)[None, :], s, dtype)
    s = warpgroup_mma(kept, k, s, is_async=True)
    y, update = warpgroup_mma_wait(1, [y, update])
    v.permute((1, 0)).store(y.to(dtype))  # which transposes it
    y = v.load(_LINES)
    t = gl.arange(0, CHUNK, gl.SliceLayout(1, _LINES))[:, None]
    gl.store(
        out + (t * WIDTH + gl.arange(0, ROWS, gl.SliceLayout(0, _LINES))[None, :]), y, t < live
    )
    fence_async_shared()
    s, kept = warpgroup_mma_wait(0, [s, kept])
    return s


@gluon.jit
def _compute(buffers, barriers, place, weights, state, resumes, out, MIXER: gl.constexpr):
    full, free = barriers
    begin, count, _, head, first_row = place
    DIM: gl.constexpr = MIXER.key_dim
    WIDTH: gl.constexpr = MIXER.heads * MIXER.value_dim
    STATE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    first = head * MIXER.value_dim + first_row
    row = first + gl.arange(0, ROWS, gl.SliceLayout(1, STATE))[:, None]
    state += row * DIM + gl.arange(0, DIM, gl.SliceLayout(0, STATE))[None, :]
    s, skip = gl.load(state, resumes, 0.0), None if MIXER.is_delta else gl.load(weights[2] + head)
    for chunk in range(gl.cdiv(count, CHUNK)):
        stage, rows = chunk % _STAGES, out + (begin + chunk * CHUNK).to(gl.int64) * WIDTH + first
        mbarrier.wait(full.index(stage), chunk // _STAGES & 1)
        s = _step(s, buffers, stage, skip, rows, count - chunk * CHUNK, WIDTH)
        mbarrier.arrive(free.index(stage))
    gl.store(state, s)


@gluon.jit(do_not_specialize=["first"])
def hopper_scan(
    q, k, v, solves, scores, factors, weights, state, out, tables, first,
    MIXER: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    """The first six arguments are TMA descriptors, whose blocks are one chunk's."""
    buffers = (
        buffers_for(q, _STAGES),
        buffers_for(k, _STAGES),
        buffers_for(v, _STAGES),
        solves if solves is None else buffers_for(solves, _STAGES),
        buffers_for(scores, _STAGES),
        buffers_for(factors, _STAGES * FACTORS),
    )
    full, free = new_barriers(_STAGES, 1), new_barriers(_STAGES, 1)
    fence_async_shared()
    pdl.follow(SM)

    PARTS: gl.constexpr = MIXER.value_dim // ROWS
    request, head = first + gl.program_id(1), gl.program_id(0) // PARTS
    begin, count, page, resumes = locate(tables, request)
    begin = begin.to(gl.int32)
    first_tile = (begin - gl.load(tables[0] + first)) // CHUNK + request - first
    place = begin, count, first_tile, head, gl.program_id(0) % PARTS * ROWS
    state += page * (MIXER.heads * MIXER.value_dim * MIXER.key_dim)
    sources, barriers = (q, k, v, solves, scores, factors), (full, free)
    gl.warp_specialize(
        [
            (_compute, (buffers, barriers, place, weights, state, resumes, out, MIXER)),
            (_copy, (sources, buffers, barriers, place, MIXER)),
        ],
        [1],
        [24],
    )

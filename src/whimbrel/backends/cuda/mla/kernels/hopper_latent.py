"""`latent.attend` for Hopper, in Gluon, at DeepSeek's sizes: 512 plain values and 64 rotary ones.

A block takes 64 heads, with three groups of warps. One gathers tiles of keys: 16-bit rows by
asynchronous copies, and FP8 rows through its registers, where it widens them. One scores the keys
and mixes the left half of the values. The third is handed those weights, and mixes the right half.

Each of the two tiles has two barriers: `full` flips when it has landed, and `free` when both halves
are mixed. `handed` flips when there are new weights, and once more for their totals.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from whimbrel.backends.cuda.attention.kernels.attention import LOG2_E, NO_SCORE, fold
from whimbrel.backends.cuda.attention.kernels.hopper_attention import as_operand, per_row
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.cuda.kernels.entries import GROUP
from whimbrel.backends.cuda.kernels.hopper_copies import copy_elements, new_barriers
from whimbrel.backends.cuda.mla.kernels.latent import row_offsets, share

TILE = gl.constexpr(64)  # heads, and keys
HALF = gl.constexpr(256)
ROTARY = gl.constexpr(64)
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_PLAIN_SHARED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE.value, 16]))
_MIXED = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF.value, 16]))
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _rows():
    return gl.arange(0, TILE, gl.SliceLayout(1, _ROWS))


@gluon.jit
def _columns(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(0, _ROWS))[None, :]


@gluon.jit
def _buffers(dtype: gl.constexpr, COUNT: gl.constexpr):
    """Allocate shared memory for tiles of rows: left halves, right halves and rotary parts."""
    return (
        gl.allocate_shared_memory(dtype, [COUNT, TILE, HALF], _SHARED),
        gl.allocate_shared_memory(dtype, [COUNT, TILE, HALF], _SHARED),
        gl.allocate_shared_memory(dtype, [COUNT, TILE, ROTARY], _SHARED),
    )


@gluon.jit
def _arrive(barrier):
    """Arrive at a barrier, with one thread for the whole warpgroup."""
    tl.debug_barrier()
    mbarrier.arrive(barrier)


@gluon.jit
def _copy(plain, rotary, buffers, stage):
    """Copy the rows that pointers give into one stage of the buffers."""
    for part in gl.static_range(3):
        target = buffers[part].index(stage)
        source = (rotary if part == 2 else plain + part * HALF) + _columns(target.shape[1])
        if source.dtype.element_ty == target.dtype:
            copy_elements(target, source)
        else:
            target.store(gl.load(source).to(gl.float32).to(target.dtype))


@gluon.jit
def _load_fp8(cache, offsets, ROW: gl.constexpr):
    """Load a tile's rotary part, and then the codes and scales of each group."""
    halves = cache.to(gl.pointer_type(gl.bfloat16)) + gl.multiple_of(offsets // 2, 8)[:, None]
    held = (gl.load(halves + ROW.rotary_at // 2 + _columns(ROTARY)),)
    for group in gl.static_range(2 * HALF // GROUP):
        codes = gl.load(cache + offsets[:, None] + group * GROUP + _columns(GROUP))
        scale = gl.load((cache + offsets + 2 * HALF).to(gl.pointer_type(gl.float32)) + group)
        held = held + (codes, scale)  # noqa: RUF005
    return held


@gluon.jit
def _widen(held, buffers, stage):
    buffers[2].index(stage).store(held[0].to(gl.float32).to(gl.float16))
    for group in gl.static_range(2 * HALF // GROUP):
        codes = held[1 + 2 * group].to(gl.float8e4nv, bitcast=True).to(gl.float16)
        target = buffers[group * GROUP // HALF].index(stage)
        wide = codes * held[2 + 2 * group].to(gl.float16)[:, None]
        target.slice(group * GROUP % HALF, GROUP, dim=1).store(wide)


@gluon.jit
def _find(keys, token, span, tile, ROW: gl.constexpr, PAGING: gl.constexpr):
    start, first, last = span
    n = gl.minimum(first + tile * TILE + _rows(), last - 1)
    return gl.multiple_of(row_offsets(keys, token, start, n, ROW, PAGING), 16)


@gluon.jit
def _gather(keys, token, span, tiles, ring, ROW: gl.constexpr, PAGING: gl.constexpr):
    buffers, full, free = ring
    if tiles > 0:
        following = _find(keys, token, span, 0, ROW, PAGING)
        for tile in range(tiles):
            offsets, stage = gl.multiple_of(following, 16), tile % 2
            if keys[0].dtype.element_ty == gl.uint8:
                held = _load_fp8(keys[0], offsets, ROW)
                following = _find(keys, token, span, tile + 1, ROW, PAGING)
                mbarrier.wait(free.index(stage), tile // 2 & 1 ^ 1)
                _widen(held, buffers, stage)
                fence_async_shared()
                _arrive(full.index(stage))
            else:
                rows = keys[0] + offsets[:, None]
                mbarrier.wait(free.index(stage), tile // 2 & 1 ^ 1)
                _copy(rows, rows + 2 * HALF, buffers, stage)
                async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
                following = _find(keys, token, span, tile + 1, ROW, PAGING)
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def _write(mixed, inverse, target, spare):
    """Store the output through a `spare` buffer, since whole rows are written faster."""
    out, stride, count = target
    dtype: gl.constexpr = out.dtype.element_ty
    spare.store((mixed * per_row(inverse, mixed)).to(dtype).to(spare.dtype, bitcast=True))
    row = _rows()[:, None]
    gl.store(
        out + row * stride + _columns(HALF), spare.load(_ROWS).to(dtype, bitcast=True), row < count
    )


@gluon.jit
def _score(q, queries, span, tiles, ring, handover, target, lse, scale):
    buffers, full, free = ring
    shared_weights, factors, handed = handover
    head = gl.minimum(_rows(), target[2] - 1)[:, None]
    _copy(q[0] + head * q[1], q[2] + head * q[3], queries, 0)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    tl.debug_barrier()

    mixed = gl.zeros([TILE, HALF], gl.float32, _MIXED)
    peak = gl.full([TILE], NO_SCORE, gl.float32, gl.SliceLayout(1, _SCORES))
    total = gl.zeros([TILE], gl.float32, gl.SliceLayout(1, _SCORES))
    for tile in range(tiles):
        stage = tile % 2
        mbarrier.wait(full.index(stage), tile // 2 & 1)
        fence_async_shared()
        scores = gl.zeros([TILE, TILE], gl.float32, _SCORES)
        for part in gl.static_range(3):
            own = buffers[part].index(stage).permute((1, 0))
            scores = warpgroup_mma(
                queries[part].index(0), own, scores, use_acc=part > 0, is_async=True
            )
        scores = warpgroup_mma_wait(0, [scores])
        if tile == tiles - 1:
            n = span[1] + tile * TILE + gl.arange(0, TILE, gl.SliceLayout(0, _SCORES))[None, :]
            scores = gl.where(n < span[2], scores, -float("inf"))
        weights, decay, peak, total = fold(scores, scale, peak, total)
        weights = as_operand(weights, mixed, shared_weights.dtype)

        mbarrier.wait(free.index(1 - stage), (tile + 1) // 2 & 1 ^ 1)  # the last weights are used
        shared_weights.store(weights)
        factors.store(decay)
        fence_async_shared()
        _arrive(handed)
        mixed *= per_row(decay, mixed)
        pending = warpgroup_mma(weights, buffers[0].index(stage), mixed, is_async=True)
        mixed, _ = warpgroup_mma_wait(0, [pending, weights])
        _arrive(free.index(stage))

    inverse = gl.where(total > 0, 1 / total, 0.0)
    mbarrier.wait(free.index(1 - tiles % 2), (tiles + 1) // 2 & 1 ^ 1)
    factors.store(inverse)
    _arrive(handed)
    _write(mixed, inverse, target, queries[0].index(0))
    if lse[0] is not None:
        row = gl.arange(0, TILE, gl.SliceLayout(1, _SCORES))
        gl.store(lse[0] + row * lse[1], (peak + gl.log2(total)) / LOG2_E, row < target[2])


@gluon.jit
def _mix_right(spare, tiles, ring, handover, target):
    buffers, _, free = ring
    weights, factors, handed = handover
    mixed = gl.zeros([TILE, HALF], gl.float32, _MIXED)
    for tile in range(tiles):
        mbarrier.wait(handed, tile & 1)
        mixed *= factors.load(gl.SliceLayout(1, _MIXED))[:, None]
        pending = warpgroup_mma(weights, buffers[1].index(tile % 2), mixed, is_async=True)
        mixed = warpgroup_mma_wait(0, [pending])
        _arrive(free.index(tile % 2))
    mbarrier.wait(handed, tiles & 1)
    _write(mixed, factors.load(gl.SliceLayout(1, _MIXED)), target, spare)


@gluon.jit(do_not_specialize=["splits"])
def hopper_attend(
    q_plain, q_rotary, keys, out, lse, heads, strides, splits, scale,
    ROW: gl.constexpr, PAGING: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    IS_FP8: gl.constexpr = keys[0].dtype.element_ty == gl.uint8
    # FP8 widens to float16 in one instruction, and to bfloat16 in several.
    dtype: gl.constexpr = gl.float16 if IS_FP8 else q_plain.dtype.element_ty
    queries = _buffers(dtype, 1)
    ring = _buffers(dtype, 2), new_barriers(2, 1 if IS_FP8 else 128), new_barriers(2, 2)
    handover = (
        gl.allocate_shared_memory(dtype, [TILE, TILE], _SHARED),
        gl.allocate_shared_memory(gl.float32, [TILE], _PLAIN_SHARED),
        new_barriers(1, 1).index(0),
    )
    pdl.follow(SM)
    blocks, split = gl.cdiv(heads, TILE), gl.program_id(2)
    token, head = (gl.program_id(0) // blocks).to(gl.int64), gl.program_id(0) % blocks * TILE
    span = share(keys, token, split, splits, TILE)
    tiles = gl.cdiv(gl.maximum(span[2] - span[1], 0), TILE)
    q_plain += token * strides[0] + head * strides[1]
    q_rotary += token * strides[2] + head * strides[3]
    q, part = (q_plain, strides[1], q_rotary, strides[3]), (token * heads + head) * splits + split
    left = out + part * 2 * HALF, splits * 2 * HALF, heads - head
    right = left[0] + HALF, left[1], left[2]
    if lse is not None:
        lse += part
    gl.warp_specialize(
        [
            (
                _score,
                (q, queries, span, tiles, ring, handover, left, (lse, splits), scale * LOG2_E),
            ),
            (_mix_right, (queries[1].index(0), tiles, ring, handover, right)),
            (_gather, (keys, token, span, tiles, ring, ROW, PAGING)),
        ],
        [4, 4],
        [160, 136],
    )

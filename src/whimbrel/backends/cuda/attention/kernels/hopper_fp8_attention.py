"""Prefill attention over an FP8 cache on Hopper's FP8 tensor cores, for heads of 128.

Tiles, spans and copies are those of `hopper_attention`. Queries are rounded to FP8 with a scale for
each row, and so are 256 times the softmax's weights.

FP8 operands cannot be read transposed, so a third warpgroup transposes the values. A thread holds
the weights of keys `8h + 2t + e` among each 16, but must hand over keys `4t + 2h + e`. So the
values get that order too, and no weight changes its thread.

These tensor cores sum with about 14 bits, so each span's product is added to the output outside
them. The two warpgroups that compute take turns at their exponentials, so that one's products
overlap with the other's softmax.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from whimbrel.backends.cuda.attention.kernels.attention import LOG2_E
from whimbrel.backends.cuda.attention.kernels.hopper_attention import (
    PAGE,
    SPAN,
    STAGES,
    await_span,
    clear_unwritten,
    copy_tiles,
    free_span,
    locate_tile,
    per_row,
    ring_of,
    store_half,
)
from whimbrel.backends.cuda.kernels import float8, pdl
from whimbrel.backends.cuda.kernels.hopper_copies import new_barriers

DIM = gl.constexpr(128)
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAGE.value, 32]))
_MIXED = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM.value, 32]))
_BLOCKS = gl.constexpr(gl.BlockedLayout([16, 4], [1, 32], [4, 1], [1, 0]))  # transposed in a thread
_TRANSPOSED = gl.constexpr(gl.NVMMASharedLayout(PAGE.value, 8, rank=2))
_GAIN = gl.constexpr(8.0)  # the weights' exponent is raised by this, into FP8's range


@gluon.jit
def _transpose_bytes(a, b, c, d):
    """Transpose each 4 × 4 block of bytes, whose rows are a word of each tensor."""
    return gl.inline_asm_elementwise(
        """{ .reg .b32 p, q, r, s;
             prmt.b32 p, $4, $5, 0x5140; prmt.b32 q, $4, $5, 0x7362;
             prmt.b32 r, $6, $7, 0x5140; prmt.b32 s, $6, $7, 0x7362;
             prmt.b32 $0, p, r, 0x5410; prmt.b32 $1, p, r, 0x7632;
             prmt.b32 $2, q, s, 0x5410; prmt.b32 $3, q, s, 0x7632; }""",
        "=r,=r,=r,=r,r,r,r,r", [a, b, c, d], (gl.int8, gl.int8, gl.int8, gl.int8),
        is_pure=True, pack=4,
    )  # fmt: skip


@gluon.jit
def _transpose_page(source, target, written):
    """`[keys, dim]` → `[dim, keys]`. Against bank conflicts, dim `4i + j` is row `32j + i`."""
    clear_unwritten(source, written, _BLOCKS)
    values = source.load(_BLOCKS).to(gl.int8, bitcast=True)
    values = values.reshape(PAGE // 16, 2, 4, 2, DIM).permute(0, 2, 4, 3, 1)  # 16s, t, dim, e, h
    first, second = values.split()
    a, b = first.split()
    c, d = second.split()
    a, b, c, d = _transpose_bytes(a, b, c, d)
    values = gl.join(gl.join(a, c), gl.join(b, d)).reshape(PAGE // 4, DIM // 4, 4, 4)
    target.store(values.permute(3, 1, 0, 2).reshape(DIM, PAGE).to(gl.float8e4nv, bitcast=True))


@gluon.jit
def _transpose(batch, values, transposed, HEADS: gl.constexpr):
    buffers, full, free = transposed
    count = 0
    for wave in range(gl.cdiv(batch[5], gl.num_programs(0))):
        _head, _token, left, length, spans, _table = locate_tile(batch, wave, HEADS)
        if left > 0:
            for span in range(spans):
                stage = count % STAGES
                low, high = await_span(values, count)
                mbarrier.wait(free.index(stage), count // STAGES & 1 ^ 1)
                _transpose_page(low, buffers.index(2 * stage), length - span * SPAN)
                _transpose_page(high, buffers.index(2 * stage + 1), length - span * SPAN - PAGE)
                fence_async_shared()
                tl.debug_barrier()
                mbarrier.arrive(full.index(stage))
                free_span(values, count)
                count += 1


@gluon.jit
def _rounded_queries(buffer):
    """The FP8 operand `[64, dim]`, and the scale of each row."""
    queries = buffer.load(gl.DotOperandLayout(0, _SCORES, 4)).to(gl.float32)
    scales = gl.maximum(gl.max(gl.abs(queries), 1), 1e-10) / float8.LARGEST
    codes = (queries * (1 / scales)[:, None]).to(gl.float8e4nv)
    return codes, gl.convert_layout(scales, gl.SliceLayout(1, _SCORES))


@gluon.jit
def _as_operand(weights):
    ordered = weights.reshape(PAGE, PAGE // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(PAGE, PAGE)
    operand = gl.convert_layout(ordered, gl.DotOperandLayout(0, _MIXED, 4), assert_trivial=True)
    return operand.to(gl.float8e4nv)


@gluon.jit
def _fold(queries, factors, state, rings, count, visible, HALF: gl.constexpr, MASKED: gl.constexpr):
    """Add span `count` to an online softmax. `visible` counts from its first key."""
    keys, values, turns = rings
    mixed, peak, total = state
    low_keys, high_keys = await_span(keys, count)
    zero = gl.zeros([PAGE, PAGE], gl.float32, _SCORES)
    low = warpgroup_mma(queries, low_keys.permute((1, 0)), zero, use_acc=False, is_async=True)
    high = warpgroup_mma(queries, high_keys.permute((1, 0)), zero, use_acc=False, is_async=True)
    low, high = warpgroup_mma_wait(0, [low, high])
    if MASKED:
        key = gl.arange(0, PAGE, gl.SliceLayout(0, _SCORES))[None, :]
        low = gl.where(key < visible[:, None], low, -float("inf"))
        high = gl.where(key + PAGE < visible[:, None], high, -float("inf"))
    higher = gl.maximum(peak, gl.max(gl.maximum(low, high), 1) * factors)
    mbarrier.wait(turns.index(HALF), count & 1 ^ 1 ^ HALF)
    shift, decay = (_GAIN - higher)[:, None], gl.exp2(peak - higher)
    low, high = gl.exp2(low * factors[:, None] + shift), gl.exp2(high * factors[:, None] + shift)
    total = total * decay + gl.sum(low + high, 1)

    first, second = _as_operand(low), _as_operand(high)
    low_values, high_values = await_span(values, count)
    mbarrier.arrive(turns.index(1 - HALF))
    part = gl.zeros_like(mixed)
    part = warpgroup_mma(first, low_values.permute((1, 0)), part, use_acc=False, is_async=True)
    part = warpgroup_mma(second, high_values.permute((1, 0)), part, is_async=True)
    part = warpgroup_mma_wait(0, [part])
    free_span(keys, count)
    free_span(values, count)
    return mixed * per_row(decay, mixed) + part, higher, total


@gluon.jit
def _compute(out, scales, batch, q, rings, HEADS: gl.constexpr, HALF: gl.constexpr):
    q_buffers, q_full, q_free = q
    done, count = 0, 0
    for wave in range(gl.cdiv(batch[5], gl.num_programs(0))):
        head, token, left, length, spans, _ = locate_tile(batch, wave, HEADS)
        if left > 0:
            mbarrier.wait(q_full.index(0), done & 1)
            queries, factors = _rounded_queries(q_buffers.index(HALF))
            factors *= scales[0]
            fence_async_shared()  # the next tile's copy must not overtake those loads
            tl.debug_barrier()
            mbarrier.arrive(q_free.index(0))
            least = length - left + HALF * PAGE + 1  # the keys that the first row sees
            visible = least + gl.arange(0, PAGE, gl.SliceLayout(1, _SCORES))
            peak = gl.full([PAGE], -float("inf"), gl.float32, gl.SliceLayout(1, _SCORES))
            state = gl.zeros([PAGE, DIM], gl.float32, _MIXED), peak, gl.zeros_like(peak)
            common = gl.minimum(least // SPAN, spans)
            for span in range(common):
                state = _fold(queries, factors, state, rings, count + span, visible, HALF, False)
            for span in range(common, spans):
                own = visible - span * SPAN
                state = _fold(queries, factors, state, rings, count + span, own, HALF, True)
            count += spans
            done += 1
            mixed = state[0] * per_row(scales[1] / state[2], state[0])
            mixed = mixed.reshape(PAGE, 4, DIM // 4).permute(0, 2, 1).reshape(PAGE, DIM)
            store_half(mixed, out, head, token, left, HEADS, HALF)


@gluon.jit(do_not_specialize=["first", "requests", "tiles"])
def hopper_fp8_prefill(
    q, cache, out, query_starts, key_lengths, page_starts, pages, first, requests, tiles,
    scale, value_scale, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    """`q` is a TMA descriptor of `[tokens, heads · dim]`, and `cache` of FP8 `[rows, dim]`."""
    rings = ring_of(q, 1), ring_of(cache, STAGES), ring_of(cache, STAGES, 1)
    buffers = gl.allocate_shared_memory(gl.float8e4nv, [2 * STAGES, DIM, PAGE], _TRANSPOSED)
    transposed, turns = (
        (buffers, new_barriers(STAGES, 1), new_barriers(STAGES, 2)),
        new_barriers(2, 1),
    )
    fence_async_shared()
    pdl.follow(SM)
    batch = query_starts, key_lengths, page_starts, first, requests, tiles
    scales, operands = (scale * LOG2_E, value_scale), (rings[1], transposed, turns)
    gl.warp_specialize(
        [
            (_compute, (out, scales, batch, rings[0], operands, HEADS, gl.constexpr(0))),
            (_compute, (out, scales, batch, rings[0], operands, HEADS, gl.constexpr(1))),
            (_transpose, (batch, rings[2], transposed, HEADS)),
            (copy_tiles, (q, cache, pages, batch, rings, HEADS, KV_HEADS)),
        ],
        [4, 4, 1],
        [200, 72, 40],
    )

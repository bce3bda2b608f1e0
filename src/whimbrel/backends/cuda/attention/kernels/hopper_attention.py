"""Prefill attention for Hopper, in Gluon, after the FlashAttention-3 paper.

It is a persistent kernel whose tiles are 128 queries of one head. One warp copies pages to shared
memory. Two warpgroups take 64 queries each, and compute the softmax of one span of keys while the
tensor cores multiply the values of the span before. A span is two pages.

Each buffer has two barriers: `full` flips when a copy has landed, `free` when both groups are done.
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

from whimbrel.backends.cuda.attention.kernels.attention import LOG2_E, find_request
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.cuda.kernels.hopper_copies import buffers_for, copy_block, new_barriers

PAGE = gl.constexpr(64)
SPAN = gl.constexpr(128)  # keys at a time, and queries in a tile
STAGES = gl.constexpr(2)
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAGE.value, 16]))
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def locate_tile(batch, wave, HEADS: gl.constexpr):
    """This block's tile in a wave. Waves run back and forth, which evens out the work."""
    query_starts, key_lengths, page_starts, first, requests, tiles = batch
    blocks, block = gl.num_programs(0), gl.program_id(0)
    index = tiles - 1 - wave * blocks - gl.where(wave % 2 == 0, block, blocks - 1 - block)
    request, tile = find_request(query_starts, index // HEADS, first, requests, 1, SPAN)
    token = gl.load(query_starts + request) + tile * SPAN
    left = gl.where(index < 0, 0, gl.load(query_starts + request + 1) - token)  # may be negative
    length = gl.load(key_lengths + request)
    spans = gl.cdiv(length - gl.maximum(left - SPAN, 0), SPAN)
    return index % HEADS, token, left, length, spans, gl.load(page_starts + request)


@gluon.jit
def _copy_span(cache, ring, count, low, high):
    buffers, full, free = ring
    stage = count % STAGES
    mbarrier.wait(free.index(stage), count // STAGES & 1 ^ 1)
    mbarrier.expect(full.index(stage), 2 * cache.block_type.nbytes)
    copy_block(cache, [low, 0], full.index(stage), buffers.index(2 * stage))
    copy_block(cache, [high, 0], full.index(stage), buffers.index(2 * stage + 1))


@gluon.jit
def copy_tiles(q, cache, pages, batch, rings, HEADS: gl.constexpr, KV_HEADS: gl.constexpr):
    queries, keys, values = rings
    q_buffers, q_full, q_free = queries
    done, count = 0, 0  # tiles and spans
    for wave in range(gl.cdiv(batch[5], gl.num_programs(0))):
        head, token, left, length, spans, table = locate_tile(batch, wave, HEADS)
        if left > 0:
            mbarrier.wait(q_free.index(0), done & 1 ^ 1)
            mbarrier.expect(q_full.index(0), 2 * q.block_type.nbytes)
            for half in gl.static_range(2):
                corner = [token + half * PAGE, head * q.block_shape[1]]
                copy_block(q, corner, q_full.index(0), q_buffers.index(half))
            kv_head = head // (HEADS // KV_HEADS)
            for span in range(spans):
                second = gl.minimum(2 * span + 1, (length - 1) // PAGE)
                low = (gl.load(pages + table + 2 * span) * 2 * KV_HEADS + kv_head) * PAGE
                high = (gl.load(pages + table + second) * 2 * KV_HEADS + kv_head) * PAGE
                _copy_span(cache, keys, count, low, high)
                _copy_span(cache, values, count, low + KV_HEADS * PAGE, high + KV_HEADS * PAGE)
                count += 1
            done += 1


@gluon.jit
def await_span(ring, count):
    buffers, full, _ = ring
    stage = count % STAGES
    mbarrier.wait(full.index(stage), count // STAGES & 1)
    return buffers.index(2 * stage), buffers.index(2 * stage + 1)


@gluon.jit
def free_span(ring, count):
    mbarrier.arrive(ring[2].index(count % STAGES))


@gluon.jit
def _start_scores(queries, pages):
    zero = gl.zeros([PAGE, PAGE], gl.float32, _SCORES)
    low = warpgroup_mma(queries, pages[0].permute((1, 0)), zero, use_acc=False, is_async=True)
    high = warpgroup_mma(queries, pages[1].permute((1, 0)), zero, use_acc=False, is_async=True)
    return low, high


@gluon.jit
def _softmax(low, high, peak, total, visible, scale, MASKED: gl.constexpr):
    """The online softmax over one span. `visible` counts from the span's first key."""
    if MASKED:
        key = gl.arange(0, PAGE, gl.SliceLayout(0, _SCORES))[None, :]
        low = gl.where(key < visible[:, None], low, -float("inf"))
        high = gl.where(key + PAGE < visible[:, None], high, -float("inf"))
    higher = gl.maximum(peak, gl.max(gl.maximum(low, high), 1) * scale)
    low, high = gl.exp2(low * scale - higher[:, None]), gl.exp2(high * scale - higher[:, None])
    decay = gl.exp2(peak - higher)
    return low, high, higher, total * decay + gl.sum(low + high, 1), decay


@gluon.jit
def as_operand(weights, mixed, dtype: gl.constexpr):
    """Round weights to `dtype` for `wgmma`, in PTX: a plain cast shuffles every pair."""
    cast: gl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    rounded = gl.inline_asm_elementwise(cast, "=r,r,r", [weights], gl.int16, is_pure=False, pack=2)
    rounded = rounded.to(dtype, bitcast=True)
    return gl.convert_layout(rounded, gl.DotOperandLayout(0, mixed.type.layout, 2))


@gluon.jit
def per_row(numbers, mixed):
    return gl.convert_layout(numbers, gl.SliceLayout(1, mixed.type.layout))[:, None]


@gluon.jit
def _fold(queries, state, rings, count, visible, scale, MASKED: gl.constexpr):
    """Score span `count`, while the weights of the span before are multiplied by its values."""
    mixed, before_low, before_high, peak, total = state
    low, high = _start_scores(queries, await_span(rings[1], count))
    low_values, high_values = await_span(rings[2], count - 1)
    pending = warpgroup_mma(before_low, low_values, mixed, is_async=True)
    pending = warpgroup_mma(before_high, high_values, pending, is_async=True)
    low, high = warpgroup_mma_wait(2, [low, high])
    free_span(rings[1], count)
    low, high, peak, total, decay = _softmax(low, high, peak, total, visible, scale, MASKED)
    # This passes at once, but its branch keeps ptxas from moving the next wait above the softmax.
    await_span(rings[2], count - 1)
    mixed, _, _ = warpgroup_mma_wait(0, [pending, before_low, before_high])
    free_span(rings[2], count - 1)
    mixed *= per_row(decay, mixed)
    dtype: gl.constexpr = queries.dtype
    return mixed, as_operand(low, mixed, dtype), as_operand(high, mixed, dtype), peak, total


@gluon.jit
def clear_unwritten(page, written, layout: gl.constexpr):
    """Zero the slots past the last key. They may hold NaN, which a zero weight would keep."""
    if written < PAGE:
        row = gl.arange(0, PAGE, gl.SliceLayout(1, layout))[:, None]
        values = page.load(layout)
        page.store(gl.where(row < written, values, gl.zeros_like(values)))
        fence_async_shared()
        tl.debug_barrier()


@gluon.jit
def store_half(mixed, out, head, token, left, HEADS: gl.constexpr, HALF: gl.constexpr):
    """Store one warpgroup's rows of the tile at `token`, as far as `left` of them exist."""
    DIM: gl.constexpr = mixed.shape[1]
    result = gl.convert_layout(mixed.to(out.dtype.element_ty), _ROWS)
    row = HALF * PAGE + gl.arange(0, PAGE, gl.SliceLayout(1, _ROWS))[:, None]
    place = row * (HEADS * DIM) + gl.arange(0, DIM, gl.SliceLayout(0, _ROWS))[None, :]
    gl.store(out + (token.to(gl.int64) * HEADS + head) * DIM + place, result, row < left)


@gluon.jit
def _compute(out, scale, batch, rings, HEADS: gl.constexpr, HALF: gl.constexpr):
    q_buffers, q_full, q_free = rings[0]
    DIM: gl.constexpr = q_buffers.shape[2]
    dtype: gl.constexpr = out.dtype.element_ty
    MIXED: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    done, count = 0, 0
    for wave in range(gl.cdiv(batch[5], gl.num_programs(0))):
        head, token, left, length, spans, _ = locate_tile(batch, wave, HEADS)
        if left > 0:
            mbarrier.wait(q_full.index(0), done & 1)
            queries = q_buffers.index(HALF).load(gl.DotOperandLayout(0, _SCORES, 2))
            least = length - left + HALF * PAGE + 1  # the keys that the first row sees
            visible = least + gl.arange(0, PAGE, gl.SliceLayout(1, _SCORES))

            low, high = _start_scores(queries, await_span(rings[1], count))
            low, high = warpgroup_mma_wait(0, [low, high])
            mbarrier.arrive(q_free.index(0))
            free_span(rings[1], count)
            peak = gl.full([PAGE], -float("inf"), gl.float32, gl.SliceLayout(1, _SCORES))
            total = gl.zeros([PAGE], gl.float32, gl.SliceLayout(1, _SCORES))
            low, high, peak, total, _decay = _softmax(low, high, peak, total, visible, scale, True)
            mixed = gl.zeros([PAGE, DIM], gl.float32, MIXED)
            state = (
                mixed,
                as_operand(low, mixed, dtype),
                as_operand(high, mixed, dtype),
                peak,
                total,
            )
            common = gl.maximum(gl.minimum(least // SPAN, spans), 1)
            for span in range(1, common):
                state = _fold(queries, state, rings, count + span, visible, scale, False)
            for span in range(common, spans):
                state = _fold(
                    queries, state, rings, count + span, visible - span * SPAN, scale, True
                )

            count += spans
            done += 1
            mixed, last_low, last_high, peak, total = state
            low_values, high_values = await_span(rings[2], count - 1)
            clear_unwritten(low_values, length - (spans - 1) * SPAN, _ROWS)
            clear_unwritten(high_values, length - (spans - 1) * SPAN - PAGE, _ROWS)
            pending = warpgroup_mma(last_low, low_values, mixed, is_async=True)
            pending = warpgroup_mma(last_high, high_values, pending, is_async=True)
            mixed, last_low, last_high = warpgroup_mma_wait(0, [pending, last_low, last_high])
            free_span(rings[2], count - 1)

            store_half(mixed * per_row(1 / total, mixed), out, head, token, left, HEADS, HALF)


@gluon.jit
def ring_of(source, COUNT: gl.constexpr, READERS: gl.constexpr = 2):
    """Buffers, `full` and `free` for so many stages, each of which so many warpgroups read."""
    return buffers_for(source, 2 * COUNT), new_barriers(COUNT, 1), new_barriers(COUNT, READERS)


@gluon.jit(do_not_specialize=["first", "requests", "tiles"])
def hopper_prefill(
    q, cache, out, query_starts, key_lengths, page_starts, pages, first, requests, tiles, scale,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    """`q` is a TMA descriptor of `[tokens, heads · dim]`, and `cache` of `[rows, dim]`."""
    rings = ring_of(q, 1), ring_of(cache, STAGES), ring_of(cache, STAGES)
    fence_async_shared()
    pdl.follow(SM)
    batch = query_starts, key_lengths, page_starts, first, requests, tiles
    scale *= LOG2_E
    gl.warp_specialize(
        [
            (_compute, (out, scale, batch, rings, HEADS, gl.constexpr(0))),
            (_compute, (out, scale, batch, rings, HEADS, gl.constexpr(1))),
            (copy_tiles, (q, cache, pages, batch, rings, HEADS, KV_HEADS)),
        ],
        [4, 1],
        [232, 40],
    )

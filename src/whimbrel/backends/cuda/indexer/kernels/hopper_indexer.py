"""`indexer.index_logits` for Hopper, in Gluon, where 64 keys in a row lie together.

A block is one group of warps that multiplies and then sums. It needs so few registers that four
blocks share a processor, and one's sums overlap the others' products.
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

from whimbrel.backends.cuda.indexer.kernels.indexer import from_mxfp4, next_request
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.cuda.kernels.hopper_copies import copy_block, new_barriers
from whimbrel.backends.cuda.kernels.key_ranges import locate, span

KEYS = gl.constexpr(64)
_SM = gl.constexpr(90)
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def _fetch(source, ring, count, place, wanted, PAGING: gl.constexpr):
    keys, scales, scale_stride = source
    buffers, full = ring
    if PAGING.entries > 0:  # few tokens read these keys, so their scales are not in L2 yet
        pdl.touch(scales + place[0] * scale_stride + place[1] + gl.arange(0, KEYS, _LANES), _SM)
    stage = (count % buffers.shape[0]).to(gl.int32)
    mbarrier.expect(full.index(stage), keys.block_type.nbytes, pred=wanted)
    corner = [place[0].to(gl.int32), place[1], 0]
    copy_block(keys, corner, full.index(stage), buffers.index(stage), pred=wanted)


@gluon.jit
def _owner(column, BLOCK_T: gl.constexpr):
    """The token and head of a column of products.

    A thread holds two of every eight columns. Those go to one token where they can, so that few of
    its sums need another thread.
    """
    NEIGHBOURS: gl.constexpr = 8 // BLOCK_T
    return column % 8 // NEIGHBOURS, column // 8 * NEIGHBOURS + column % NEIGHBOURS


@gluon.jit
def _sum_heads(terms, BLOCK_T: gl.constexpr):
    """Sum over the heads: `[keys, columns]` → `[keys, tokens]`."""
    return gl.sum(gl.sum(terms.reshape(KEYS, terms.shape[1] // 8, BLOCK_T, 8 // BLOCK_T), 1), 2)


@gluon.jit
def _load_queries(
    q, first, tokens, heads,
    PART: gl.constexpr, WIDTH: gl.constexpr, BLOCK_T: gl.constexpr, BLOCK_H: gl.constexpr,
):  # fmt: skip
    ROWS: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])
    own, head = _owner(gl.arange(0, BLOCK_T * BLOCK_H, gl.SliceLayout(1, ROWS)), BLOCK_T)
    place = (gl.minimum(first + own, tokens - 1) * heads + gl.minimum(head, heads - 1))[:, None]
    codes = gl.load(q + place * WIDTH + gl.arange(0, PART, gl.SliceLayout(0, ROWS))[None, :])
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=PART, element_bitwidth=8, rank=2)
    return gl.allocate_shared_memory(
        gl.float8e4nv, codes.shape, layout, codes.to(gl.float8e4nv, bitcast=True)
    )


@gluon.jit(do_not_specialize=["tokens", "splits"])
def hopper_index_logits(
    q, weights, keys, scales, ranges, out, tokens, heads, scale_strides, out_stride, splits,
    FP4: gl.constexpr, PAGING: gl.constexpr, RELATIVE: gl.constexpr,
    BLOCK_T: gl.constexpr, BLOCK_H: gl.constexpr, STAGES: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    """The indexer's logits. `keys` is a TMA descriptor of `[pages, rows, bytes]`."""
    PART: gl.constexpr = keys.block_shape[2]
    WIDTH: gl.constexpr = 2 * PART if FP4 else PART
    COLUMNS: gl.constexpr = BLOCK_T * BLOCK_H
    PRODUCTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 32])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, PRODUCTS, 4)
    # Paged keys pass through L2 once, and should not push out logits that are about to be read.
    EVICTION: gl.constexpr = "evict_last" if PAGING.entries > 0 else ""
    buffers = gl.allocate_shared_memory(keys.dtype, [STAGES, 1, KEYS, PART], keys.layout)
    full = new_barriers(STAGES, 1)
    pdl.follow(SM)
    first = (gl.cdiv(tokens, BLOCK_T) - 1 - gl.program_id(0)).to(gl.int64) * BLOCK_T
    column, head = _owner(gl.arange(0, COLUMNS, gl.SliceLayout(0, PRODUCTS)), BLOCK_T)
    place = gl.minimum(first + column, tokens - 1) * heads + head
    weight = gl.load(weights + place, head < heads, 0.0)[None, :] / 2

    zero = gl.zeros([KEYS, COLUMNS], gl.float32, PRODUCTS)
    SUMS: gl.constexpr = _sum_heads(zero, BLOCK_T).type.layout
    token = gl.minimum(first + gl.arange(0, BLOCK_T, gl.SliceLayout(0, SUMS)), tokens - 1)
    key = gl.arange(0, KEYS, gl.SliceLayout(1, SUMS))
    starts, ends = span(ranges, token)
    out += (token * out_stride - (starts if RELATIVE else 0))[None, :] + key[:, None]
    queries = _load_queries(q, first, tokens, heads, PART, WIDTH, BLOCK_T, BLOCK_H)
    if FP4:
        odd_queries = _load_queries(q + PART, first, tokens, heads, PART, WIDTH, BLOCK_T, BLOCK_H)
    fence_async_shared()
    tl.debug_barrier()

    source, ring = (keys, scales, scale_strides[0]), (buffers, full)
    lead, count = first, gl.to_tensor(0).to(gl.uint32)
    while lead < gl.minimum(first + BLOCK_T, tokens):
        following, lows, highs = next_request(ranges, token, starts, ends, lead, first + BLOCK_T)
        begin, high = gl.min(lows, 0) // KEYS * KEYS, gl.max(highs, 0)
        run = gl.cdiv(gl.maximum(high - begin, 0), splits * KEYS) * KEYS
        begin += gl.program_id(1) * run
        end = gl.minimum(begin + run, high)
        if begin < end:
            last = (end - 1) // KEYS * KEYS
            for ahead in gl.static_range(STAGES):
                start = begin + ahead * KEYS
                prefetch = locate(ranges, lead, gl.minimum(start, last), PAGING)
                _fetch(source, ring, count + ahead, prefetch, start < end, PAGING)
            page, row = locate(ranges, lead, begin, PAGING)
            start, targets = begin, out + begin
            distance = ((begin + key)[:, None] - lows[None, :]).to(gl.uint32)  # wraps if before
            seen = gl.maximum(highs - lows, 0).to(gl.uint32)[None, :]
            while start < end:
                scale_at = scales + page * scale_strides[0] + row
                page, row = locate(ranges, lead, gl.minimum(start + KEYS, last), PAGING)
                later = locate(ranges, lead, gl.minimum(start + STAGES * KEYS, last), PAGING)
                own = gl.arange(0, KEYS, gl.SliceLayout(1, OPERAND)) if FP4 else key
                scale = gl.load(scale_at + own, own < end - start, 0)
                stage = (count % STAGES).to(gl.int32)
                mbarrier.wait(full.index(stage), (count // STAGES & 1).to(gl.int32))
                tile = buffers.index(stage).reshape([KEYS, PART])
                if FP4:
                    byte = gl.arange(0, PART, gl.SliceLayout(0, OPERAND))
                    even, odd, scale = from_mxfp4(
                        tile.load(OPERAND).to(gl.uint8, bitcast=True), scale, byte, SM
                    )
                    even, odd = (
                        even.to(gl.float8e4nv, bitcast=True),
                        odd.to(gl.float8e4nv, bitcast=True),
                    )
                    products = warpgroup_mma(even, queries.permute((1, 0)), zero, use_acc=False)
                    products = warpgroup_mma(odd, odd_queries.permute((1, 0)), products)
                    scale = gl.convert_layout(scale, gl.SliceLayout(1, SUMS))
                else:
                    products = warpgroup_mma(
                        tile, queries.permute((1, 0)), zero, use_acc=False, is_async=True
                    )
                    products, scale = (
                        warpgroup_mma_wait(0, [products]),
                        scale.to(gl.float32, bitcast=True),
                    )
                tl.debug_barrier()  # every warp has read the tile
                _fetch(source, ring, count, later, start + STAGES * KEYS < end, PAGING)
                count += 1
                # Twice the ReLU: additions run at twice the rate of comparisons.
                sums = _sum_heads((products + gl.abs(products)) * weight, BLOCK_T)
                gl.store(targets, sums * scale[:, None], distance < seen, eviction_policy=EVICTION)
                targets, distance, start = targets + KEYS, distance + KEYS, start + KEYS
        lead = following

"""Scales and rotates the inputs of a calibrated matrix, as `ops.deferred.Rounder` describes."""

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import pdl
from whimbrel.ops.deferred import ROTATED_BLOCK

GROUP = tl.constexpr(ROTATED_BLOCK)
_LEVELS = tl.constexpr(ROTATED_BLOCK.bit_length() - 1)


@triton.jit
def _hadamard(x):
    """Transform `[groups, GROUP]`. Sums of pairs need only shuffles, and no shared memory."""
    GROUPS: tl.constexpr = x.shape[0]
    is_first = tl.arange(0, 2)[None, :, None] == 0
    for level in tl.static_range(_LEVELS):
        pairs = x.reshape(GROUPS * GROUP >> level + 1, 2, 1 << level)
        sums = tl.sum(pairs, 1, keep_dims=True)
        x = tl.where(is_first, sums, sums - 2 * pairs).reshape(GROUPS, GROUP)
    return x


@triton.jit(do_not_specialize=["rows"])
def rotate_inputs(
    x, scales, out, experts, table, order, rows, x_stride,
    WIDTH: tl.constexpr, SHARE: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """Row `m` of `out` is `x[m // SHARE]`, times the `scales` of `experts[m]`, and rotated.

    With a `table` from `group_by_expert`, rows are placed as by `stage_inputs`, and get the scales
    of their tile's expert. A block takes `BLOCK` groups, which may be of several rows.
    """
    pdl.release(SM)
    group = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    m = group // (WIDTH // GROUP)
    k = group % (WIDTH // GROUP) * GROUP + tl.arange(0, GROUP)[None, :]
    source, live = m, m < rows
    if experts is None and table is None:
        factors = tl.load(scales + k)
        pdl.wait(SM)
    else:
        pdl.wait(SM)
        if table is None:
            expert = tl.maximum(tl.load(experts + m, live, 0), 0)
        else:
            entry = table + tl.minimum(m, rows - 1) // TILE * 3
            expert, pair = tl.load(entry), tl.load(entry + 1) + m % TILE
            live &= pair < tl.load(entry + 2)
            if order is not None:
                source = tl.load(order + pair, live, 0)
        factors = tl.load(scales + expert * WIDTH + k, live, 0.0)
    values = tl.load(x + (source // SHARE).to(tl.int64) * x_stride + k, live, 0.0)
    rotated = _hadamard(values.to(tl.float32) * factors.to(tl.float32))
    tl.store(out + m.to(tl.int64) * WIDTH + k, rotated, live)

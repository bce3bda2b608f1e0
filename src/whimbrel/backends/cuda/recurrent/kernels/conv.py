"""The causal depthwise convolution. The state is the last inputs, `[taps − 1, channels]`."""

import triton
import triton.language as tl

from whimbrel.backends.cuda.attention.kernels.attention import find_request
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.cuda.recurrent.kernels.stepwise import locate


@triton.jit
def _inputs(source, t, inside, TAPS: tl.constexpr):
    """A request's inputs at rows `t`, as float32. Negative rows come from its state."""
    x, x_stride, count, state, channels, resumes = source
    new = tl.load(x + t.to(tl.int64) * x_stride, inside & (t >= 0) & (t < count), 0.0)
    old = tl.load(state + (t + TAPS - 1) * channels, inside & (t < 0) & resumes, 0.0)
    return new.to(tl.float32) + old


@triton.jit(do_not_specialize=["first", "requests"])
def causal_conv(
    x, weight, bias, state, out, tables, keep, first, requests, x_stride, channels,
    TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Convolve a tile of rows, for the requests from `first` on. Tiles of one row are decodes.

    Only a request's first tile reads its state, so that tile also writes the new one.
    """
    pdl.follow(SM)
    if BLOCK_T == 1:
        request, tile = tl.program_id(0), 0
    else:
        request, tile = find_request(tables[0], tl.program_id(0), first, requests, 1, BLOCK_T)
    begin, count, page, resumes = locate(tables, request)
    if tile * BLOCK_T >= count:
        return
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    t, inside = tile * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], c < channels
    state += page * (TAPS - 1) * channels + c
    source = x + begin * x_stride + c, x_stride, count, state, channels, resumes
    y = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for tap in tl.static_range(TAPS):
        factor = tl.load(weight + tap * channels + c, inside, 0.0)
        y += factor * _inputs(source, t + (tap + 1 - TAPS), inside, TAPS)
    if bias is not None:
        y += tl.load(bias + c, inside, 0.0)
    if SILU:
        y *= tl.sigmoid(y)
    tl.store(out + (begin + t) * channels + c, y, inside & (t < count))

    if tile == 0:
        kept = count if keep is None else tl.load(keep + request)
        slot = tl.arange(0, BLOCK_S)[:, None]
        stored = inside & (slot < TAPS - 1)
        last = _inputs(source, kept + (1 - TAPS) + slot, stored, TAPS)
        tl.debug_barrier()  # other threads may still have to read the old state
        tl.store(state + slot * channels, last, stored)

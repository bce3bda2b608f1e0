"""The causal depthwise convolution. The state is the last inputs, `[taps − 1, channels]`."""

import triton
import triton.language as tl

from whimbrel.backends.cuda.attention.kernels.attention import find_request
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.cuda.recurrent.kernels.stepwise import locate


@triton.jit
def _row(source, t, TAPS: tl.constexpr, EARLY: tl.constexpr):
    """A request's inputs at row `t`, as float32. If `EARLY`, negative rows come from its state."""
    x, x_stride, count, state, channels, resumes, inside = source
    row = tl.load(x + t.to(tl.int64) * x_stride, inside & (t >= 0) & (t < count), 0.0)
    row = row.to(tl.float32)
    if EARLY:
        row += tl.load(state + (t + TAPS - 1) * channels, inside & (t < 0) & resumes, 0.0)
    return row


@triton.jit(do_not_specialize=["first", "requests"])
def causal_conv(
    x, weight, bias, state, out, tables, keep, first, requests, x_stride, channels,
    TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """Convolve a tile of rows, for the requests from `first` on. Tiles of one row are decodes.

    Only a request's first tile reads its state, so that tile also writes the new one. Each channel
    belongs to one thread, which loads all its rows before it stores any.
    """
    pdl.release(SM)
    if BLOCK_T == 1:
        request, start = tl.program_id(0), tl.zeros((), tl.int32)
    else:
        request, tile = find_request(tables[0], tl.program_id(0), first, requests, 1, BLOCK_T)
        start = tile * BLOCK_T
    begin, count, page, resumes = locate(tables, request)
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    inside, factors, rows = c < channels, (), ()
    state += page * (TAPS - 1) * channels + c
    for tap in tl.static_range(TAPS):
        factors += (tl.load(weight + tap * channels + c, inside, 0.0),)
    shift = 0.0 if bias is None else tl.load(bias + c, inside, 0.0)
    pdl.wait(SM)
    if start >= count:
        return

    source = x + begin * x_stride + c, x_stride, count, state, channels, resumes, inside
    for i in tl.static_range(1 - TAPS, BLOCK_T):
        rows += (_row(source, start + i, TAPS, i < 0),)
    if start == 0:
        kept, last = count if keep is None else tl.load(keep + request), ()
        for i in tl.static_range(1 - TAPS, 0):
            last += (_row(source, kept + i, TAPS, True),)
        for slot in tl.static_range(TAPS - 1):
            tl.store(state + slot * channels, last[slot], inside)
    for i in tl.static_range(BLOCK_T):
        y = shift
        for tap in tl.static_range(TAPS):
            y += factors[tap] * rows[i + tap]
        if SILU:
            y *= tl.sigmoid(y)
        tl.store(out + (begin + start + i) * channels + c, y, inside & (start + i < count))

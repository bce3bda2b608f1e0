"""`stepwise_scan` for when whole prompts must go a token at a time, to keep their bits.

Arithmetic then takes the time, and not memory. So `prepare_tokens` does once what all the rows of a
state would repeat. And the state is held in narrow strips of columns: only eight threads share the
sum of a row, and each thread has four rows.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.cuda.recurrent.kernels.stepwise import gates, inverse_length, locate

BLOCK_ROWS = gl.constexpr(64)  # of a state, for four warps
_STRIP = gl.constexpr(32)
_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))


@triton.jit
def prepare_tokens(
    inputs, strides, weights, vectors, factors,
    MIXER: tl.constexpr, BLOCK_H: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Write one token's float32 `vectors` and `factors`, for some heads of each.

    `vectors` `[tokens, key heads, 2, key_dim]` are queries and keys, as the rule takes them.
    `factors` `[tokens, heads, 2]` are the state's decay and the gain of its update.
    """
    pdl.follow(SM)
    DIM: tl.constexpr = MIXER.key_dim
    KEY_HEADS: tl.constexpr = MIXER.heads // MIXER.group
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    d, has_key = tl.arange(0, DIM)[None, :], (head < KEY_HEADS)[:, None]
    vectors += (token * KEY_HEADS + head)[:, None] * (2 * DIM) + d
    for i in tl.static_range(2):
        x = tl.load(inputs[i] + token * strides[i] + head[:, None] * DIM + d, has_key, 0.0)
        if MIXER.is_delta:
            x *= inverse_length(x)[:, None] * (DIM**-0.5 if i == 0 else 1.0)
        tl.store(vectors + i * DIM, x, has_key)
    live = head < MIXER.heads
    log_decay, gain = gates(inputs, strides, weights, token, live, head * live, MIXER)
    factors += (token * MIXER.heads + head) * 2
    tl.store(factors, tl.exp(log_decay), live)
    tl.store(factors + 1, gain, live)


@gluon.jit
def _load_strips(pointers, mask, COLUMNS: gl.constexpr):
    """Rows of so many columns as a tuple of strips. `pointers` are those of the first."""
    strips = ()
    for first in gl.static_range(0, COLUMNS, _STRIP):
        strips += (gl.load(pointers + first, mask, 0.0),)
    return strips


@gluon.jit
def _load_token(sources, token, MIXER: gl.constexpr):
    """One head's query, key, values, decay and gain."""
    vectors, v, v_stride, factors = sources
    DIM: gl.constexpr = MIXER.key_dim
    vectors += token * (MIXER.heads // MIXER.group * 2 * DIM)
    factors += token * (MIXER.heads * 2)
    q, k = _load_strips(vectors, True, DIM), _load_strips(vectors + DIM, True, DIM)
    return q, k, gl.load(v + token * v_stride), gl.load(factors), gl.load(factors + 1)


@gluon.jit
def _dot(state, vector):
    """The products `[rows]` of the state's rows and a vector, both in strips."""
    total = state[0] * vector[0]
    for i in gl.static_range(1, len(state)):
        total = gl.fma(state[i], vector[i], total)
    return gl.sum(total, 1)


@gluon.jit
def _advance(state, token, skip, MIXER: gl.constexpr):
    """The strips of the state after one token, and its outputs `[rows]`."""
    q, k, v, decay, gain = token
    v = v.to(gl.float32)
    update = gain * (v - decay * _dot(state, k) if MIXER.is_delta else v)
    after = ()
    for i in gl.static_range(len(state)):
        after += (gl.fma(update[:, None], k[i], state[i] * decay),)
    return after, _dot(after, q) if skip is None else _dot(after, q) + skip * v


@gluon.jit
def hopper_stepwise(
    vectors, factors, v, v_stride, skips, state, out, tables, keep,
    MIXER: gl.constexpr, SM: gl.constexpr,
):  # fmt: skip
    """Run some rows of one head's state through the tokens of request `grid[1]`: one at least."""
    pdl.release(SM)
    DIM: gl.constexpr = MIXER.key_dim
    ROWS: gl.constexpr = MIXER.heads * MIXER.value_dim
    request, first = gl.program_id(1), gl.program_id(0) * BLOCK_ROWS
    begin, count, page, resumes = locate(tables, request)
    head, d = first // MIXER.value_dim, gl.arange(0, _STRIP, gl.SliceLayout(0, _LAYOUT))[None, :]
    row = first + gl.arange(0, BLOCK_ROWS, gl.SliceLayout(1, _LAYOUT))
    sources = vectors + head // MIXER.group * (2 * DIM) + d, v + row, v_stride, factors + 2 * head
    state += (page * ROWS + row[:, None]) * DIM + d
    skip = skips if skips is None else gl.load(skips + head)
    pdl.wait(SM)
    kept = count if keep is None else gl.load(keep + request)
    strips, token = _load_strips(state, resumes, DIM), _load_token(sources, begin, MIXER)
    for t in range(count):
        following = _load_token(sources, begin + gl.minimum(t + 1, count - 1), MIXER)
        strips, y = _advance(strips, token, skip, MIXER)
        gl.store(out + (begin + t) * ROWS + row, y)
        if t + 1 == kept:
            for i in gl.static_range(len(strips)):
                gl.store(state + i * _STRIP, strips[i])
        token = following

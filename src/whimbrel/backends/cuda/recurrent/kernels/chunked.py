"""Gated DeltaNet and Mamba-2 for prompts, in chunks of tokens on the tensor cores.

Within a chunk that starts from the state `S`, with `G` the running sum of the log decays and
`Γ[i, j] = exp(G[i] − G[j])` for `j ≤ i`:

    U = T · (V − exp(G) · K·Sᵀ), where T = (I + β · strict(Γ ∘ K·Kᵀ))⁻¹ · β; for Mamba-2, U = Δ · V
    O = exp(G) · Q·Sᵀ + P · U,   where P = Γ ∘ Q·Kᵀ
    S ← exp(G[last]) · S + Uᵀ · Γ[last] · K

`T` and `P` do not depend on the state, so `chunk_matrices` makes them for all chunks at once.
`chunked_scan` then walks a request's chunks with the state in registers, and never stores it in
between. `stepwise` describes the operands.
"""

import triton
import triton.language as tl

from whimbrel.backends.cuda.attention.kernels.attention import find_request
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.cuda.linear.kernels.products import await_product
from whimbrel.backends.cuda.recurrent.kernels.stepwise import gates, inverse_length, locate

CHUNK = tl.constexpr(64)
FACTORS = tl.constexpr(4)
"""A chunk's vectors of factors: for K·Sᵀ, for Q·Sᵀ, for U in the new state, and for the old one."""


@triton.jit
def _queries_and_keys(inputs, strides, start, live, head, MIXER, BLOCK_K: tl.constexpr):
    """Load one head's `q` and `k` from the row `start` on, each `[CHUNK, BLOCK_K]`."""
    t, d = tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK_K)[None, :]
    key, inside = head // MIXER.group * MIXER.key_dim + d, live[:, None] & (d < MIXER.key_dim)
    q = tl.load(inputs[0] + start * strides[0] + (t * strides[0] + key), inside, 0.0)
    return q, tl.load(inputs[1] + start * strides[1] + (t * strides[1] + key), inside, 0.0)


@triton.jit
def _invert(lower, i, j):
    """`(I + lower)⁻¹` for a strictly lower matrix, by doubling the size of its inverted blocks.

    Unlike a power series, this stays small where a chunk repeats a key, so float16 is enough.
    """
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        joining = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, joining).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["first", "requests"])
def chunk_matrices(
    inputs, strides, weights, solves, scores, factors, tables, first, requests,
    MIXER: tl.constexpr, BLOCK_K: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Store one chunk's and head's `T` in `solves`, `P` in `scores`, and its `factors`.

    Each is indexed `[tiles, heads, ...]`, with the tiles that `find_request` gives to requests.
    """
    pdl.follow(SM)
    tile, head = tl.program_id(0) // MIXER.heads, tl.program_id(0) % MIXER.heads
    request, chunk = find_request(tables[0], tile, first, requests, 1, CHUNK)
    begin, count, _, _ = locate(tables, request)
    if chunk * CHUNK >= count:
        return
    t = tl.arange(0, CHUNK)
    start, live, i, j = begin + chunk * CHUNK, chunk * CHUNK + t < count, t[:, None], t[None, :]
    q, k = _queries_and_keys(inputs, strides, start, live, head, MIXER, BLOCK_K)
    log_decay, gain = gates(inputs, strides, weights, start + t, live, head, MIXER)
    so_far = tl.cumsum(log_decay)
    total = tl.min(so_far)  # the last, since no term is positive
    decay = tl.where(i >= j, tl.exp(so_far[:, None] - so_far[None, :]), 0.0)
    place = tl.program_id(0).to(tl.int64) * (CHUNK * CHUNK) + i * CHUNK + j
    factors += tl.program_id(0).to(tl.int64) * (FACTORS * CHUNK) + t
    if MIXER.is_delta:
        q_scale, k_scale = inverse_length(q) * MIXER.key_dim**-0.5, inverse_length(k)
    else:
        q_scale, k_scale = tl.full((CHUNK,), 1.0, tl.float32), gain
    decay *= k_scale[None, :]
    tl.store(scores + place, tl.dot(q, k.T) * decay * q_scale[:, None])
    tl.store(factors, tl.exp(so_far) * k_scale)
    tl.store(factors + CHUNK, tl.exp(so_far) * q_scale)
    tl.store(factors + 2 * CHUNK, tl.exp(total - so_far) * k_scale)
    tl.store(factors + 3 * CHUNK, tl.exp(total))
    if MIXER.is_delta:
        lower = tl.where(i > j, tl.dot(k, k.T) * decay * (gain * k_scale)[:, None], 0.0)
        tl.store(solves + place, _invert(lower, i, j) * gain[None, :])


@triton.jit(do_not_specialize=["first"])
def chunked_scan(
    inputs, strides, weights, solves, scores, factors, state, out, tables, first,
    MIXER: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_K: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Run `BLOCK_V` rows of one head's state through the chunks of request `first + grid[1]`.

    All products are transposed, so that the left operand of each is the result of the last.
    """
    pdl.follow(SM)
    dtype: tl.constexpr = out.dtype.element_ty
    WIDTH: tl.constexpr = MIXER.heads * MIXER.value_dim
    PARTS: tl.constexpr = (MIXER.value_dim + BLOCK_V - 1) // BLOCK_V
    request, head = first + tl.program_id(1), tl.program_id(0) // PARTS
    begin, count, page, resumes = locate(tables, request)
    first_tile = (begin - tl.load(tables[0] + first)) // CHUNK + request - first
    row = tl.program_id(0) % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    t, d = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    value, has_row = head * MIXER.value_dim + row, row < MIXER.value_dim
    state += (page * WIDTH + value) * MIXER.key_dim + d
    s = tl.load(state, has_row & (d < MIXER.key_dim) & resumes, 0.0)
    for chunk in range(tl.cdiv(count, CHUNK)):
        start, live = begin + chunk * CHUNK, t < count - chunk * CHUNK
        index = (first_tile + chunk) * MIXER.heads + head
        own = factors + index * (FACTORS * CHUNK)
        q_factors, decay = tl.load(own + CHUNK + t), tl.load(own + 3 * CHUNK)
        matrix, transposed = index * (CHUNK * CHUNK), t[:, None] + t[None, :] * CHUNK
        q, k = _queries_and_keys(inputs, strides, start, live, head, MIXER, BLOCK_K)
        values = inputs[2] + start * strides[2] + (t[None, :] * strides[2] + value)
        v = tl.load(values, has_row & live[None, :], 0.0)
        before = s.to(dtype)
        u = v.to(tl.float32)
        if MIXER.is_delta:
            u -= tl.dot(before, k.T) * tl.load(own + t)[None, :]
            u = tl.dot(u.to(dtype), tl.load(solves + matrix + transposed))
        y = tl.dot(before, q.T) * q_factors[None, :]
        if not MIXER.is_delta:
            y += tl.load(weights[2] + head) * u
        y = tl.dot(u.to(dtype), tl.load(scores + matrix + transposed), y)
        u *= tl.load(own + 2 * CHUNK + t)[None, :]
        s = await_product(tl.dot(u.to(dtype), k, s * decay), SM)
        tl.store(out + start * WIDTH + (t[None, :] * WIDTH + value), y, has_row & live[None, :])
    tl.store(state, s, has_row & (d < MIXER.key_dim))

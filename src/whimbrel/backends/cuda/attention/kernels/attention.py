"""Attention over the paged cache.

The query heads that share a KV head are neighbouring rows of one matrix product: row `r` of a
request is head `r % group` of token `r // group`. Scores are kept in base 2 inside a kernel.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import epilogue, float8, pdl

LOG2_E = tl.constexpr(1.4426950408889634)
_MASK_BITS = tl.constexpr(31)
NO_SCORE = tl.constexpr(-1e30)  # finite, since a row may see none of a tile's keys


@dataclass(frozen=True)
class Layer:
    """The sizes, and the rules of `ops.attention.Variant`, that a kernel is compiled for."""

    kv_heads: int
    group: int  # query heads to a KV head
    dim: int
    page: int
    causal: bool
    window: int | None
    chunk: int | None
    soft_cap: float | None
    trees: bool  # whether the batch has masks


@triton.jit
def _key_ranges(query, begin, count, length, masks, LAYER: tl.constexpr):
    """The first and last key that each of a request's queries sees, and its tree mask.

    Queries past `count` repeat the last.
    """
    query = tl.minimum(query, count - 1)
    own = length - count + query if LAYER.causal else length - 1 + query * 0
    mask = own * 0 if masks is None else tl.load(masks + begin + query)
    lowest = own * 0
    if LAYER.causal and (LAYER.window is not None or LAYER.chunk is not None):
        back = own  # in positions, of which hidden keys take none
        for bit in range(_MASK_BITS if LAYER.trees else 0):
            back -= mask >> bit & 1
        if LAYER.chunk is not None:
            back %= LAYER.chunk
        if LAYER.window is not None:
            back = tl.minimum(back, LAYER.window - 1)
        for bit in range(_MASK_BITS if LAYER.trees else 0):
            back += tl.where(bit < back, mask >> bit & 1, 0)
        lowest = own - back
    if not LAYER.causal and LAYER.window is not None:
        lowest = tl.maximum(length - count + query - LAYER.window + 1, 0)
        own = tl.minimum(length - count + query + LAYER.window - 1, own)
    return lowest, own, mask


@triton.jit
def _load_queries(pointers, inside, cache):
    """Load queries, as float16 for an FP8 cache, which converts to that in one instruction."""
    queries = tl.load(pointers, inside, 0.0)
    if cache.dtype.element_ty == tl.uint8 and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)
    return queries


@triton.jit
def _begin(queries, sinks, head, counted):
    """The initial state of an online softmax: the output, the maximum and the sum."""
    peak, total = tl.full(head.shape, NO_SCORE, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head, counted, -float("inf")) * LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    return tl.zeros(queries.shape, tl.float32), peak, total


@triton.jit
def _weigh(scores, peak, total, key, ranges, scale, LAYER: tl.constexpr, MASKED: tl.constexpr):
    """Scale, cap and mask a tile's scores, and `fold` them."""
    lowest, own, mask = ranges
    factor = scale * LOG2_E if LAYER.soft_cap is None else LOG2_E
    if LAYER.soft_cap is not None:
        scores = epilogue.soft_cap(scores * scale, LAYER.soft_cap)
    if MASKED:
        key = key[None, :]
        seen = key <= own
        if LAYER.window is not None or LAYER.chunk is not None:
            seen &= key >= lowest
        if LAYER.trees:
            bit = tl.minimum(tl.maximum(own - key - 1, 0), _MASK_BITS)
            seen &= (key == own) | (mask >> bit & 1 == 0)
        scores = tl.where(seen, scores, -float("inf"))
    return fold(scores, factor, peak, total)


@triton.jit
def fold(scores, factor, peak, total):
    """One step of an online softmax over `scores · factor`, in base 2.

    Returns the weights, the factor for all earlier ones, and the new maximum and sum.
    """
    higher = tl.maximum(peak, tl.max(scores, 1) * factor)
    weights, decay = tl.exp2(scores * factor - higher[:, None]), tl.exp2(peak - higher)
    return weights, decay, higher, total * decay + tl.sum(weights, 1)


@triton.jit
def _attend(
    queries, state, source, first, last, ranges, scale,
    LAYER: tl.constexpr, BLOCK_N: tl.constexpr, MASKED: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Fold keys `first` to `last` into a softmax. Unless `MASKED`, every row sees them all."""
    VALUES: tl.constexpr = LAYER.kv_heads * LAYER.page * LAYER.dim  # from a key to its value
    head_cache, table = source
    mixed, peak, total = state
    j, d = tl.arange(0, BLOCK_N), tl.arange(0, queries.shape[1])[None, :]
    for start in range(first, last, BLOCK_N):
        page = tl.load(table + start // LAYER.page).to(tl.int64)
        entries = head_cache + page * (2 * VALUES) + start % LAYER.page * LAYER.dim
        entries += j[:, None] * LAYER.dim + d
        inside = d < LAYER.dim
        if MASKED:
            inside &= (start + j < last)[:, None]  # later slots may hold NaN
        keys, values = tl.load(entries, inside, 0), tl.load(entries + VALUES, inside, 0)
        if keys.dtype == tl.uint8:
            keys = float8.widen(keys, queries.dtype, SM)
            values = float8.widen(values, queries.dtype, SM)
        scores = tl.dot(queries, keys.T, input_precision="ieee")
        weights, decay, peak, total = _weigh(
            scores, peak, total, start + j, ranges, scale, LAYER, MASKED
        )
        mixed *= decay[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
    return mixed, peak, total


@triton.jit
def _attend_pairs(
    queries, state, source, first, last, ranges, scale,
    LAYER: tl.constexpr, BLOCK_N: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """A masked `_attend` for an FP8 cache, which it reads as pairs of bytes.

    Shared memory can hand the tensor cores 16-bit values transposed, but not 8-bit ones. So even
    and odd dimensions are two products.
    """
    HALF: tl.constexpr = LAYER.dim // 2
    VALUES: tl.constexpr = LAYER.kv_heads * LAYER.page * HALF
    head_cache, table = source
    head_cache = head_cache.to(tl.pointer_type(tl.int16))
    mixed, peak, total = state
    even_queries, odd_queries = queries.reshape(queries.shape[0], HALF, 2).split()
    even, odd = tl.zeros(even_queries.shape, tl.float32), tl.zeros(even_queries.shape, tl.float32)
    j, d = tl.arange(0, BLOCK_N), tl.arange(0, HALF)[None, :]
    for start in range(first, last, BLOCK_N):
        page = tl.load(table + start // LAYER.page).to(tl.int64)
        entries = (
            head_cache + page * (2 * VALUES) + start % LAYER.page * HALF + j[:, None] * HALF + d
        )
        inside = (start + j < last)[:, None]
        even_keys, odd_keys = float8.widen_pairs(tl.load(entries, inside, 0).T, SM)
        scores = tl.dot(odd_queries, odd_keys, tl.dot(even_queries, even_keys))
        weights, decay, peak, total = _weigh(
            scores, peak, total, start + j, ranges, scale, LAYER, True
        )
        even_values, odd_values = float8.widen_pairs(tl.load(entries + VALUES, inside, 0), SM)
        even = tl.dot(weights.to(tl.float16), even_values, even * decay[:, None])
        odd = tl.dot(weights.to(tl.float16), odd_values, odd * decay[:, None])
    return tl.join(even, odd).reshape(mixed.shape), peak, total


@triton.jit
def _result(state, value_scale):
    """Normalise the output of an online softmax. A row that saw no key gets zeros."""
    mixed, _, total = state
    return mixed * tl.where(total > 0, value_scale / total, 0.0)[:, None]


@triton.jit
def find_request(query_starts, tile, first, requests, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """The request that a tile of rows belongs to, and which of its tiles that is.

    A request with `n` rows and `r` prompts before it owns the tiles from `n // BLOCK_M + r`.
    """
    base = tl.load(query_starts + first)
    low, high = first, requests
    while high - low > 1:
        middle = (low + high) // 2
        owned = (tl.load(query_starts + middle) - base) * GROUP // BLOCK_M + middle - first
        low, high = tl.where(owned <= tile, middle, low), tl.where(owned <= tile, high, middle)
    return low, tile - ((tl.load(query_starts + low) - base) * GROUP // BLOCK_M + low - first)


@triton.jit(do_not_specialize=["first", "requests"], do_not_specialize_on_alignment=["page_starts"])
def prefill(
    q, cache, out, query_starts, key_lengths, page_starts, pages, masks, sinks,
    first, requests, q_stride, scale, value_scale,
    LAYER: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """Attention for the requests from `first` on. Late rows see the most keys, so they go first."""
    pdl.follow(SM)
    GROUP: tl.constexpr = LAYER.group
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, tile = index % LAYER.kv_heads, index // LAYER.kv_heads
    request, tile = find_request(query_starts, tile, first, requests, GROUP, BLOCK_M)
    begin = tl.load(query_starts + request)
    count = tl.load(query_starts + request + 1) - begin
    if tile * BLOCK_M >= count * GROUP:
        return
    row, d = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    inside = (row < count * GROUP)[:, None] & (d < LAYER.dim)
    query, head = row[:, None] // GROUP, kv_head * GROUP + row % GROUP
    token, place = (begin + query).to(tl.int64), head[:, None] * LAYER.dim + d
    queries = _load_queries(q + token * q_stride + place, inside, cache)

    ranges = _key_ranges(query, begin, count, tl.load(key_lengths + request), masks, LAYER)
    lowest, own, _ = ranges
    start, end = 0, tl.max(own) + 1
    common = tl.maximum(tl.min(own) + 1 - (_MASK_BITS if LAYER.trees else 0), 0)
    common = common // BLOCK_N * BLOCK_N  # every row sees the keys from `start` to here
    source = cache + kv_head * LAYER.page * LAYER.dim, pages + tl.load(page_starts + request)
    state = _begin(queries, sinks, head, True)
    if LAYER.window is not None or LAYER.chunk is not None:
        early = tl.min(lowest) // BLOCK_N * BLOCK_N
        start = tl.cdiv(tl.max(lowest), BLOCK_N) * BLOCK_N
        common, late = tl.maximum(common, start), tl.minimum(start, end)
        state = _attend(
            queries, state, source, early, late, ranges, scale, LAYER, BLOCK_N, True, SM
        )
    state = _attend(queries, state, source, start, common, ranges, scale, LAYER, BLOCK_N, False, SM)
    state = _attend(queries, state, source, common, end, ranges, scale, LAYER, BLOCK_N, True, SM)
    out += token * (LAYER.kv_heads * GROUP * LAYER.dim) + place
    tl.store(out, _result(state, value_scale), inside)


@triton.jit
def _runs(batch, request, splits, shortest, LAYER: tl.constexpr, QUERIES: tl.constexpr):
    """Cuts the keys that a request's queries see into at most `splits` runs of whole pages.

    Returns its first query, its queries and keys, and the runs' start, length and number.
    """
    query_starts, key_lengths, masks = batch
    begin, length = tl.load(query_starts + request), tl.load(key_lengths + request)
    count = 1 if QUERIES == 1 else tl.load(query_starts + request + 1) - begin
    start = 0
    if LAYER.window is not None or LAYER.chunk is not None:
        lowest, _, _ = _key_ranges(tl.arange(0, QUERIES), begin, count, length, masks, LAYER)
        start = tl.min(lowest) // LAYER.page * LAYER.page
    run = tl.maximum(tl.cdiv(length - start, splits * LAYER.page) * LAYER.page, shortest)
    return begin, count, length, start, run, tl.maximum(tl.cdiv(length - start, run), 1)


@triton.jit(
    do_not_specialize=["first", "splits", "shortest"],
    do_not_specialize_on_alignment=["page_starts"],
)
def decode(
    q, cache, out, parts, part_lse, query_starts, key_lengths, page_starts, pages, masks, sinks,
    first, splits, shortest, q_stride, scale, value_scale,
    LAYER: tl.constexpr, QUERIES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Attention over one run of keys, for requests from `first` on of up to `QUERIES` queries.

    A request of several runs is left for `merge`: in `parts`, `[tokens from first, heads, splits,
    dim]`, with their natural log-sum-exps in `part_lse`.
    """
    request, kv_head = first + tl.program_id(0) // LAYER.kv_heads, tl.program_id(0) % LAYER.kv_heads
    split, tile = tl.program_id(1), tl.program_id(2)
    batch = query_starts, key_lengths, masks
    begin, count, length, start, run, runs = _runs(batch, request, splits, shortest, LAYER, QUERIES)
    if split >= runs:
        return  # at once, to make room for the next kernels: the first run waits for all
    start += split * run
    end = tl.minimum(start + run, length)
    cache += kv_head * LAYER.page * LAYER.dim
    table = pages + tl.load(page_starts + request)
    KEY_BYTES: tl.constexpr = LAYER.dim * cache.dtype.element_ty.primitive_bitwidth // 8
    if KEY_BYTES % 16 == 0 and start < end:
        lane = tl.arange(0, 256)
        page = tl.load(table + start // LAYER.page).to(tl.int64)
        ahead = cache + (2 * page + lane) * (LAYER.kv_heads * LAYER.page * LAYER.dim)
        size = tl.minimum(end - start, LAYER.page) * KEY_BYTES
        pdl.prefetch(ahead, tl.where(lane < 2, size, 0), SM)
    pdl.follow(SM)  # only now, so that the next kernels' weights queue behind that page
    if tile * BLOCK_M >= count * LAYER.group:
        return

    row, d = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    query, head = row // LAYER.group, kv_head * LAYER.group + row % LAYER.group
    token, live = (begin + query).to(tl.int64), query < count
    inside = live[:, None] & (d < LAYER.dim)
    queries = _load_queries(q + (token * q_stride + head * LAYER.dim)[:, None] + d, inside, cache)
    ranges = _key_ranges(query[:, None], begin, count, length, masks, LAYER)
    state, source = _begin(queries, sinks, head, split == 0), (cache, table)
    IN_PAIRS: tl.constexpr = KEY_BYTES == BLOCK_D and LAYER.dim == BLOCK_D and BLOCK_D >= 32
    if IN_PAIRS and queries.dtype == tl.float16:
        state = _attend_pairs(queries, state, source, start, end, ranges, scale, LAYER, BLOCK_N, SM)
    else:
        state = _attend(queries, state, source, start, end, ranges, scale, LAYER, BLOCK_N, True, SM)
    mixed = _result(state, value_scale)
    HEADS: tl.constexpr = LAYER.kv_heads * LAYER.group
    if runs == 1:
        tl.store(out + (token * HEADS + head)[:, None] * LAYER.dim + d, mixed, inside)
    else:
        part = ((token - first) * HEADS + head) * splits + split
        tl.store(parts + part[:, None] * LAYER.dim + d, mixed, inside)
        tl.store(part_lse + part, (state[1] + tl.log2(state[2])) / LOG2_E, live)


@triton.jit(do_not_specialize=["first", "splits", "shortest"])
def merge(
    parts, part_lse, out, query_starts, key_lengths, masks, first, splits, shortest,
    LAYER: tl.constexpr, QUERIES: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Joins the runs that `decode` wrote for some heads of one query, and reads no others."""
    pdl.release(SM)
    HEADS: tl.constexpr = LAYER.kv_heads * LAYER.group
    batch, request = (query_starts, key_lengths, masks), first + tl.program_id(0)
    begin, count, _, _, _, runs = _runs(batch, request, splits, shortest, LAYER, QUERIES)
    pdl.wait(SM)
    if runs > 1 and tl.program_id(2) < count:
        token = (begin + tl.program_id(2)).to(tl.int64)
        head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None, None]
        split, d = tl.arange(0, BLOCK_S)[None, :, None], tl.arange(0, BLOCK_D)[None, None, :]
        part = ((token - first) * HEADS + head) * splits + split
        written = (head < HEADS) & (split < runs)
        lse = tl.load(part_lse + part, written, -float("inf"))
        mixed = tl.load(parts + part * LAYER.dim + d, written & (d < LAYER.dim), 0.0)
        weights = tl.exp(lse - tl.max(lse, 1, keep_dims=True))
        mixed = tl.sum(mixed * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
        place = (token * HEADS + head) * LAYER.dim + d
        tl.store(out + place, mixed, (head < HEADS) & (d < LAYER.dim))

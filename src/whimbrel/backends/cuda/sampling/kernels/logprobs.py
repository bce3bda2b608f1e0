"""Scores tokens, and lists each row's likeliest without sorting it."""

import triton
import triton.language as tl

from whimbrel.backends.cuda.kernels import pdl, ranking


@triton.jit
def _load_chunk(logits, chunk, vocab, CHUNK: tl.constexpr):
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + token, token < vocab, -float("inf"))
    return x, tl.where(token < vocab, ranking.key(x, token), ranking.LOWEST)


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def chunk_stats(
    logits, tokens, bests, masses, above, stride, vocab, CHUNK: tl.constexpr, SM: tl.constexpr
):
    """Store each chunk's best key, its mass relative to that, and how many beat the row's token."""
    pdl.follow(SM)
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    logits += row * stride
    x, keys = _load_chunk(logits, chunk, vocab, CHUNK)
    place, best = row * tl.num_programs(1) + chunk, tl.max(keys)
    tl.store(bests + place, best)
    mass = tl.where(x == -float("inf"), 0.0, tl.exp(x - ranking.value_of(best)))
    tl.store(masses + place, tl.sum(mass))
    token = tl.maximum(tl.load(tokens + row), 0)
    tl.store(above + place, tl.sum((x > tl.load(logits + token)).to(tl.int32)))


@triton.jit(do_not_specialize=["top"], do_not_specialize_on_alignment=["tokens"])
def top_logprobs(
    logits, tokens, bests, masses, above, ids, logprobs, ranks, stride, vocab, top,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """List a row's `top` likeliest tokens, rereading only the chunk that held the last one."""
    pdl.follow(SM)
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    logits += row * stride
    ids += row * (1 + top)
    logprobs += row * (1 + top)
    place, inside = row * tl.cdiv(vocab, CHUNK) + chunk, chunk * CHUNK < vocab
    heads = tl.load(bests + place, inside, ranking.LOWEST)
    peak = ranking.value_of(tl.max(heads))
    mass = tl.load(masses + place, inside, 0.0) * tl.exp(ranking.value_of(heads) - peak)
    log_total = tl.log(tl.sum(tl.where(inside, mass, 0.0)))

    token = tl.maximum(tl.load(tokens + row), 0)
    tl.store(ids, token)
    tl.store(logprobs, tl.load(logits + token) - peak - log_total)
    tl.store(ranks + row, 1 + tl.sum(tl.load(above + place, inside, 0)))
    for column in range(1, 1 + top):
        best = tl.max(heads)
        tl.store(ids + column, ranking.index_of(best))
        tl.store(logprobs + column, ranking.value_of(best) - peak - log_total)
        source = ranking.index_of(best) // CHUNK
        _, keys = _load_chunk(logits, source, vocab, CHUNK)
        heads = tl.where(
            chunk == source, tl.max(tl.where(keys < best, keys, ranking.LOWEST)), heads
        )

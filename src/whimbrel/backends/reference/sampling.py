"""Sampling and logprobs in NumPy."""

import numpy as np

from whimbrel.core.step import NOT_FINITE, PENDING
from whimbrel.ops.sampling import FloatParam, IntParam, SamplerState, SamplingOps, Uses
from whimbrel.ops.tensor import Array

_GOLDEN = 0x9E3779B9


class ReferenceSampling(SamplingOps):
    def fill_pending(self, tokens: Array, req_indices: Array, state: SamplerState) -> None:
        leading = tokens[: len(req_indices)]
        leading[:] = np.where(leading == PENDING, state.last_tokens[req_indices], leading)

    def sample(
        self, logits: Array, req_indices: Array, positions: Array, state: SamplerState
    ) -> Array:
        for row, req_index, position in zip(logits, req_indices, positions, strict=True):
            is_finite = np.isfinite(row).all()
            token = sample_row(row, state, req_index, int(position)) if is_finite else 0
            state.last_tokens[req_index] = token
            if state.ints[req_index, IntParam.USES] & Uses.COUNTS:
                state.counts[req_index, token] += 2
        return np.where(np.isfinite(logits).all(axis=1), state.last_tokens[req_indices], NOT_FINITE)

    def process_logits(self, logits: Array, req_indices: Array, state: SamplerState) -> Array:
        out = logits.copy()
        for row in np.flatnonzero(np.isfinite(logits).all(axis=1)):
            out[row] = _process(logits[row], state, req_indices[row])
        return out

    def logprobs(self, logits: Array, tokens: Array, top: int) -> tuple[Array, Array, Array]:
        best = np.argsort(-logits, axis=1, kind="stable")[:, :top] if top else logits[:, :0]
        ids = np.concatenate([np.maximum(tokens, 0)[:, None], best.astype(np.int32)], axis=1)
        chosen = np.take_along_axis(logits, ids, axis=1)
        peak = logits.max(axis=1, keepdims=True)
        total = np.exp(logits - peak).sum(axis=1, keepdims=True)
        ranks = 1 + (logits > chosen[:, :1]).sum(axis=1, dtype=np.int32)
        return ids, chosen - peak - np.log(total), ranks


def sample_row(logits: Array, state: SamplerState, req_index: int, position: int) -> int:
    """Choose a token from finite logits `[vocab]`."""
    floats, ints = state.floats[req_index], state.ints[req_index]
    scores = _process(logits, state, req_index)
    if floats[FloatParam.TEMPERATURE] == 0:
        return int(np.argmax(scores))
    # The largest of score + Gumbel noise is an exact draw, and needs no sum over the vocabulary.
    seed = ints[[IntParam.SEED_LOW, IntParam.SEED_HIGH]].view(np.uint32)
    noise = -np.log(-np.log(uniforms(seed, position, len(logits))))
    return int(np.argmax(scores + noise))


def _process(logits: Array, state: SamplerState, req_index: int) -> Array:
    floats, ints = state.floats[req_index], state.ints[req_index]
    scores = _adjust(logits, state, req_index)
    if floats[FloatParam.TEMPERATURE] == 0:
        return scores
    scores = (scores - scores.max()) / floats[FloatParam.TEMPERATURE]
    filters = floats[FloatParam.MIN_P], ints[IntParam.TOP_K], floats[FloatParam.TOP_P]
    return np.where(scores >= cutoff(scores, *filters), scores, -np.inf)


def cutoff(scores: Array, min_p: float, top_k: int, top_p: float) -> float:
    """The lowest score that passes min-p, top-k and top-p, in turn. Its equals pass too."""
    ranked = np.sort(scores)[::-1].astype(np.float64)
    ranked = ranked[np.exp(ranked) >= min_p]
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        mass = np.cumsum(np.exp(ranked))
        ranked = ranked[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    return float(ranked[-1])


def uniforms(seed: Array, position: int, count: int) -> Array:
    """Draw a number in (0, 1) for each token, from a seed of two uint32 words and a position."""
    first = _mix(seed[:1] ^ _mix(np.array([(position + _GOLDEN) % 2**32], np.uint32)))
    second = _mix(seed[1:] + first)
    bits = _mix(_mix(np.arange(count, dtype=np.uint32) ^ first) + second)
    values: Array = ((bits >> 9) + 0.5) / 2**23
    return values


def _mix(x: Array) -> Array:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    mixed: Array = x ^ (x >> 16)
    return mixed


def _adjust(logits: Array, state: SamplerState, req_index: int) -> Array:
    """Apply a request's logit bias, penalties and token mask."""
    floats, uses = state.floats[req_index], Uses(int(state.ints[req_index, IntParam.USES]))
    if Uses.BIAS in uses:
        logits = logits + state.bias[req_index]
    if Uses.COUNTS in uses:
        counts, penalty = state.counts[req_index], floats[FloatParam.REPETITION_PENALTY]
        penalized = np.where(logits > 0, logits / penalty, logits * penalty)
        logits = np.where(counts > 0, penalized, logits)
        generated = (counts >> 1).astype(np.float32)
        logits = logits - generated * floats[FloatParam.FREQUENCY_PENALTY]
        logits = logits - np.minimum(generated, 1) * floats[FloatParam.PRESENCE_PENALTY]
    if Uses.ALLOWED in uses:
        bits = np.unpackbits(state.allowed[req_index].view(np.uint8), bitorder="little")
        logits = np.where(bits[: len(logits)], logits, -np.inf)
    return logits

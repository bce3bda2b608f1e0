"""Sampling and logprobs in PyTorch. It draws the tokens that the reference back end draws."""

import torch
from torch import Tensor

from whimbrel.backends.pytorch.context import TorchOps
from whimbrel.backends.pytorch.ranking import top_indices
from whimbrel.core.step import NOT_FINITE, PENDING
from whimbrel.ops.sampling import FloatParam, IntParam, SamplerState, SamplingOps, Uses

_GOLDEN = 0x9E3779B9
_MASS_UNIT = 2.0**40  # probabilities are summed as integers, since not every device has float64


class TorchSampling(TorchOps, SamplingOps):
    def fill_pending(self, tokens: Tensor, req_indices: Tensor, state: SamplerState) -> None:
        leading = tokens[: len(req_indices)]
        leading.copy_(torch.where(leading == PENDING, state.last_tokens[req_indices], leading))

    def sample(
        self, logits: Tensor, req_indices: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        floats, ints = _parameters(state, req_indices)
        draws = floats[FloatParam.TEMPERATURE] != 0
        filters = (ints[IntParam.TOP_K] != 0) | (floats[FloatParam.TOP_P] < 1)
        filters = draws & (filters | (floats[FloatParam.MIN_P] > 0))
        stages = torch.cat([ints[IntParam.USES] != 0, draws, filters], dim=1).any(dim=0)
        tokens = req_indices.new_empty(len(logits))

        def work(scores: Tensor) -> None:
            """Skip the stages that no row needs: they are a hundred passes over the logits."""
            adjusts, draws, filters = stages.tolist()
            if adjusts:
                scores = _adjust(scores, state, req_indices, floats, ints)
            if draws:
                scores = _temper(scores, floats, ints, filters=filters)
                # The largest of score + Gumbel noise is an exact draw.
                uniforms = _uniforms(ints, positions, self.arange(scores.shape[1]))
                is_greedy = floats[FloatParam.TEMPERATURE] == 0
                scores = torch.where(is_greedy, scores, scores - (-uniforms.log()).log())
            tokens.copy_(scores.argmax(dim=1))

        self.context.host_callback(work, logits)
        state.last_tokens[req_indices] = tokens
        # Only padding shares a request index, and it counts nothing.
        state.counts[req_indices, tokens] += 2 * _uses(ints, Uses.COUNTS)[:, 0].int()
        return tokens.masked_fill(~logits.isfinite().all(dim=1), NOT_FINITE)

    def process_logits(self, logits: Tensor, req_indices: Tensor, state: SamplerState) -> Tensor:
        floats, ints = _parameters(state, req_indices)
        adjusted = _adjust(logits, state, req_indices, floats, ints)
        return _temper(adjusted, floats, ints, filters=True)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        ids = tokens.clamp(min=0).long()[:, None]
        if top:
            ids = torch.cat([ids, top_indices(logits, top)], dim=1)
        ranks = 1 + (logits > logits.gather(1, ids[:, :1])).sum(dim=1)
        return ids.int(), logits.log_softmax(dim=1).gather(1, ids), ranks.int()


def _parameters(state: SamplerState, req_indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' floats and integers, in which each parameter is a column `[rows, 1]`."""
    return state.floats[req_indices].T[..., None], state.ints[req_indices].T[..., None]


def _uses(ints: Tensor, what: Uses) -> Tensor:
    return ints[IntParam.USES] & what.value != 0


def _adjust(
    logits: Tensor, state: SamplerState, req_indices: Tensor, floats: Tensor, ints: Tensor
) -> Tensor:
    """Apply each row's bias, penalties and token mask."""
    logits = torch.where(_uses(ints, Uses.BIAS), logits + state.bias[req_indices], logits)

    counts = state.counts[req_indices] * _uses(ints, Uses.COUNTS)
    penalty = floats[FloatParam.REPETITION_PENALTY]
    penalized = torch.where(logits > 0, logits / penalty, logits * penalty)
    logits = torch.where(counts > 0, penalized, logits)
    generated = (counts >> 1).float()
    logits = logits - generated * floats[FloatParam.FREQUENCY_PENALTY]
    logits = logits - generated.clamp(max=1) * floats[FloatParam.PRESENCE_PENALTY]

    vocab = torch.arange(logits.shape[1], device=logits.device)
    allowed = state.allowed[req_indices][:, vocab // 32] >> (vocab % 32).int() & 1
    return torch.where(_uses(ints, Uses.ALLOWED) & (allowed == 0), -torch.inf, logits)


def _temper(logits: Tensor, floats: Tensor, ints: Tensor, *, filters: bool) -> Tensor:
    """Apply the temperature and, with `filters`, min-p, top-k and top-p, to rows that draw."""
    temperature = floats[FloatParam.TEMPERATURE]
    scores = (logits - logits.amax(dim=1, keepdim=True)) / temperature
    if filters:
        scores = scores.masked_fill(scores < _cutoff(scores, floats, ints), -torch.inf)
    return torch.where(temperature == 0, logits, scores)


def _cutoff(scores: Tensor, floats: Tensor, ints: Tensor) -> Tensor:
    """Each row's lowest score that passes min-p, top-k and top-p, in turn: `[rows, 1]`."""
    ranked, vocab = scores.sort(dim=1, descending=True).values, scores.shape[1]
    top_k, top_p = ints[IntParam.TOP_K].long(), floats[FloatParam.TOP_P]
    kept = ranked.exp() >= floats[FloatParam.MIN_P]
    kept &= ranked >= ranked.gather(1, (top_k.clamp(max=vocab) - 1) % vocab)  # 0 keeps all
    masses = (ranked.exp().masked_fill(~kept, 0) * _MASS_UNIT).long()
    running = masses.cumsum(dim=1)
    kept &= (running - masses < top_p * running[:, -1:]) | (top_p >= 1)
    return ranked.gather(1, (kept.sum(dim=1, keepdim=True) - 1).clamp(min=0))


def _uniforms(ints: Tensor, positions: Tensor, vocab: Tensor) -> Tensor:
    """A number in (0, 1) for each row and token, from the row's seed and position."""
    first = _mix(ints[IntParam.SEED_LOW] ^ _mix(positions[:, None] + _signed(_GOLDEN)))
    second = _mix(ints[IntParam.SEED_HIGH] + first)
    bits = _mix(_mix(vocab.int() ^ first) + second)
    return (_shift_right(bits, 9).float() + 0.5) / 2**23


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int32: PyTorch has little arithmetic for uint32."""
    x = (x ^ _shift_right(x, 16)) * _signed(0x85EBCA6B)
    x = (x ^ _shift_right(x, 13)) * _signed(0xC2B2AE35)
    return x ^ _shift_right(x, 16)


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Shift int32 as if it had no sign."""
    return (x >> bits) & ((1 << 32 - bits) - 1)


def _signed(word: int) -> int:
    """The int32 with the bits of a uint32 whose top bit is set."""
    return word - 2**32

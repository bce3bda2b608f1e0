"""Scores a text, and measures how far two models' predictions of it are apart."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from whimbrel.core.sampling import SamplingParams
from whimbrel.llm import LLM
from whimbrel.ops.tensor import Array

TOP_TOKENS = 128  # of each prediction, which are compared one by one
_LEAST_REST = 1e-6  # of a probability: float32 logprobs do not resolve less


class Predictions(NamedTuple):
    """What a model expects at each position of a text."""

    logprobs: Array  # [positions]: of the token that came
    tokens: Array  # [positions, top]: the likeliest, in descending order
    top_logprobs: Array  # [positions, top]

    @classmethod
    def of(cls, llm: LLM, window: list[int], top: int) -> Self:
        """Predict each token of `window` but the first."""
        params = SamplingParams(max_tokens=0, prompt_logprobs=top)
        (result,) = llm.generate(window, params, use_tqdm=False)
        rows = [row for row in result.prompt_logprobs or () if row]
        ranked = [sorted(row, key=lambda id: (-row[id].logprob, id))[:top] for row in rows]
        return cls(
            np.array([row[token].logprob for row, token in zip(rows, window[1:], strict=True)]),
            np.array(ranked, np.int32),
            np.array([[row[id].logprob for id in ranked[at]] for at, row in enumerate(rows)]),
        )

    @classmethod
    def join(cls, windows: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*windows, strict=True)))

    @property
    def perplexity(self) -> float:
        return math.exp(-math.fsum(self.logprobs) / len(self.logprobs))


def divergence(reference: Predictions, other: Predictions) -> float:
    """The mean of KL(reference ‖ other), in nats.

    The tokens that only one of the two lists, or neither, count as a single outcome. So this is a
    lower bound on the divergence over the whole vocabulary.
    """
    total = 0.0
    for at, (ours, theirs) in enumerate(zip(reference.tokens, other.tokens, strict=True)):
        _, first, second = np.intersect1d(ours, theirs, return_indices=True)
        p, q = _with_rest(reference.top_logprobs[at, first], other.top_logprobs[at, second])
        total += float(np.exp(p) @ (p - q))
    return total / len(reference.tokens)


def top_agreement(reference: Predictions, other: Predictions) -> float:
    """The share of positions at which both find the same token likeliest."""
    return float(np.mean(reference.tokens[:, 0] == other.tokens[:, 0]))


def _with_rest(*logprobs: Array) -> list[Array]:
    return [np.append(it, math.log(max(1 - np.exp(it).sum(), _LEAST_REST))) for it in logprobs]

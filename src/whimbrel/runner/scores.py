"""Computes logprobs on the device, and copies them to the host."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress, islice

import numpy as np

from whimbrel.core.request import TokenLogprobs
from whimbrel.core.step import StepPlan, StepResult
from whimbrel.ops.backend import Backend
from whimbrel.ops.tensor import Tensor

Scores = Callable[[], list[TokenLogprobs]]
"""A function that waits for the logprobs of some rows, and returns them."""


def score(ops: Backend, logits: Tensor, tokens: Tensor, top: int) -> Scores:
    """Start scoring `tokens` `[rows]`, with the `top` likeliest of `logits` `[rows, vocab]`."""
    copies = [ops.read(tensor) for tensor in ops.sampling.logprobs(logits, tokens, top)]
    return lambda: [
        TokenLogprobs(ids[0], values[0], rank, list(zip(ids[1:], values[1:], strict=True)))
        for ids, values, rank in zip(*(copy().tolist() for copy in copies), strict=True)
    ]


def answer_logits(ops: Backend, plan: StepPlan, logits: Tensor) -> Callable[[], dict[int, bytes]]:
    """Start reading the logits of each reranking request's answers, by the index of its chunk."""
    sampling = compress(enumerate(plan.requests), plan.chunks.samples)
    reads = [
        (index, ops.read(logits[row]), list(request.pooling.answers))
        for row, (index, request) in enumerate(sampling)
        if request.pooling
    ]
    return lambda: {at: read()[ids].astype(np.float32).tobytes() for at, read, ids in reads}


def assign_logprobs(scores: list[TokenLogprobs], plan: StepPlan, result: StepResult) -> None:
    """Give each request what it asked for, from the scores of all the tokens in `result`."""
    rows = iter(scores)
    for index, (request, tokens) in enumerate(zip(plan.requests, result.tokens, strict=True)):
        own = list(islice(rows, len(tokens)))
        if (top := request.params.logprobs) is not None:
            result.logprobs[index] = [replace(each, top=each.top[:top]) for each in own]

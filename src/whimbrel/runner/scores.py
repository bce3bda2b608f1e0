"""Logprobs, from the device to the host."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice

from whimbrel.core.request import TokenLogprobs
from whimbrel.core.step import Chunk, StepResult
from whimbrel.ops.backend import Backend
from whimbrel.ops.tensor import Tensor

Scores = Callable[[], list[TokenLogprobs]]
"""Waits for the scores of some rows."""


def score(ops: Backend, logits: Tensor, tokens: Tensor, top: int) -> Scores:
    copies = [ops.read(tensor) for tensor in ops.sampling.logprobs(logits, tokens, top)]
    return lambda: [
        TokenLogprobs(ids[0], values[0], rank, list(zip(ids[1:], values[1:], strict=True)))
        for ids, values, rank in zip(*(copy().tolist() for copy in copies), strict=True)
    ]


def most_wanted(chunks: Iterable[Chunk]) -> int | None:
    """The alternatives to score sampled tokens with; `None` if nobody asks for logprobs."""
    tops = (chunk.request.params.logprobs for chunk in chunks if chunk.samples)
    return max((top for top in tops if top is not None), default=None)


def hand_out(scores: list[TokenLogprobs], chunks: Sequence[Chunk], results: StepResult) -> None:
    """Give each request what it asked for, from the scores of all the tokens in `results`."""
    rows = iter(scores)
    for chunk, result in zip(chunks, results, strict=True):
        own = list(islice(rows, len(result.tokens)))
        if (top := chunk.request.params.logprobs) is not None:
            result.logprobs = [replace(each, top=each.top[:top]) for each in own]

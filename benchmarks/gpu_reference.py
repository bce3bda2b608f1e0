"""What the GPU benchmarks check their results against: plain PyTorch."""

import statistics
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import silu

from whimbrel import LLM, SamplingParams
from whimbrel.backends.pytorch.packing import Matrix
from whimbrel.frontend.results import RequestOutput

DEVICE = "torch:cuda"

# For the mean difference of logprobs. A model that computes something else is off by 2 or more.
_LOGPROB_TOLERANCE = 0.5
_FP8_LOGPROB_TOLERANCE = 1.3  # inputs and keys are rounded too, which 32 random layers amplify


class WrongResult(Exception):
    pass


def check(work: str, actual: Tensor, expected: Tensor, tolerance: float = 0.01) -> None:
    """Raises `WrongResult` unless the relative error of every row is within `tolerance`."""
    difference = actual.float() - expected.float()
    error = (difference.norm(dim=-1) / expected.float().norm(dim=-1)).max().item()
    if not error <= tolerance:
        raise WrongResult(f"{work}: the result is wrong, with a relative error of {error:.3g}")


def swiglu(y: Tensor) -> Tensor:
    gate, up = y.chunk(2, dim=-1)
    return silu(gate) * up


def _rotating_int4() -> AbstractContextManager[object]:
    """Give the PyTorch back end the dummy model of calibrated int4: plain codes, then rotated."""
    hadamard, expand = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 6), Matrix.expand
    rotation = (hadamard / 8).to(DEVICE.removeprefix("torch:"))

    def rotated(matrix: Matrix, rows: slice | Tensor) -> Tensor:
        values = expand(matrix, rows)
        if matrix.format != "int4" or matrix.columns % 64:
            return values
        return (values.unflatten(-1, (-1, 64)) @ rotation).flatten(-2)

    return patch.object(Matrix, "expand", rotated)


def check_model(folder: str, quantization: str | None, results: Sequence[RequestOutput]) -> float:
    """Score greedy answers again on the PyTorch back end, and return the mean difference.

    Raises `WrongResult` if that is too large. The GPU must have room for the dummy model.
    """
    texts = [each.prompt_token_ids + each.outputs[0].token_ids for each in results]
    flags = {"max_total_tokens": 4096, "max_num_seqs": 4, "max_num_batched_tokens": 4096}
    with (
        _rotating_int4() if quantization == "int4" else nullcontext(),
        LLM(folder, device=DEVICE, load_format="dummy", quantization=quantization, **flags) as llm,
    ):
        scored = llm.generate(
            texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False
        )
    errors = []
    for result, exact in zip(results, scored, strict=True):
        answer, rows = result.outputs[0], exact.prompt_logprobs[len(result.prompt_token_ids) :]
        for token, ours, theirs in zip(answer.token_ids, answer.logprobs, rows, strict=True):
            errors.append(abs(ours[token].logprob - theirs[token].logprob))
    tolerance = _FP8_LOGPROB_TOLERANCE if quantization == "fp8" else _LOGPROB_TOLERANCE
    if not (error := statistics.mean(errors)) <= tolerance:
        raise WrongResult(f"the result is wrong, with logprobs off by {error:.3g}")
    return error

"""Launches Hopper's scans: over the chunks of prompts, or a token at a time."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks
from whimbrel.backends.cuda.recurrent.kernels import hopper_stepwise as kernels
from whimbrel.backends.cuda.recurrent.kernels.chunked import CHUNK
from whimbrel.backends.cuda.recurrent.kernels.hopper_scan import ROWS, hopper_scan
from whimbrel.backends.cuda.recurrent.kernels.stepwise import Mixer
from whimbrel.backends.cuda.tma import describe


def scan(
    gpu: Gpu,
    grid: tuple[int, int],
    inputs: Sequence[Tensor],
    scratch: tuple[Tensor | None, Tensor, Tensor],
    *others: object,
) -> None:
    """`inputs` are q, k and v, and `scratch` is what `chunk_matrices` wrote."""
    size, (*matrices, factors) = CHUNK.value, scratch
    widths = inputs[0].shape[2], inputs[1].shape[2], ROWS.value
    rows = (
        describe(x.view(len(x), -1), size, width, swizzled=True)
        for x, width in zip(inputs, widths, strict=True)
    )
    squares = (
        None if x is None else describe(x.view(-1, size), size, size, swizzled=True)
        for x in matrices
    )
    vectors = describe(factors.view(-1, size), 1, size)
    gpu.launch(hopper_scan, grid, *rows, *squares, vectors, *others, num_warps=4, maxnreg=136)


def stepwise(
    gpu: Gpu,
    requests: int,
    operands: tuple[Any, ...],
    state: Tensor,
    out: Tensor,
    tables: tuple[Tensor, ...],
    keep: Tensor | None,
    mixer: Mixer,
) -> None:
    """Run all `requests` a token at a time."""
    (inputs, strides, weights), tokens, heads = operands, len(out), mixer.heads
    vectors = gpu.empty(tokens, heads // mixer.group, 2, mixer.key_dim)
    factors, together = gpu.empty(tokens, heads, 2), 16
    gpu.launch(
        kernels.prepare_tokens, (tokens, blocks(heads, together)),
        *operands, vectors, factors, mixer, together,
    )  # fmt: skip
    gpu.launch(
        kernels.hopper_stepwise, (heads * mixer.value_dim // kernels.BLOCK_ROWS.value, requests),
        vectors, factors, inputs[2], strides[2], None if mixer.is_delta else weights[2],
        state, out, tables, keep, mixer, maxnreg=128,
    )  # fmt: skip

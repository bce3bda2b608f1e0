"""Launches Hopper's scan over the chunks of prompts."""

from collections.abc import Sequence

from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.recurrent.kernels.chunked import CHUNK
from whimbrel.backends.cuda.recurrent.kernels.hopper_scan import ROWS, hopper_scan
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

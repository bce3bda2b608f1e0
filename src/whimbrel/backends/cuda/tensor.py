"""Copies, sums and scales of rows on a GPU. Arithmetic is float32, rounded once."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from numpy.typing import DTypeLike
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.backends.pytorch.arrays import torch_type
from whimbrel.ops.tensor import TensorOps

PIECE = 1024
"""The columns that a block takes."""


@dataclass
class CudaTensor(TensorOps):
    gpu: Gpu
    dtype: torch.dtype

    def scratch(self, rows: int, width: int, dtype: DTypeLike | None = None) -> Tensor:
        return self.gpu.empty(rows, width, dtype=torch_type(dtype) if dtype else self.dtype)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        out, grid = pieces(self.gpu, len(rows), x)
        self.gpu.launch(take_rows, grid, x, rows, out, x.stride(0), x.shape[1], PIECE)
        return out

    def put_rows(self, x: Tensor, target: Tensor, rows: Tensor | None = None) -> None:
        store_rows(self.gpu, x, target, rows, adds=False)

    def add(self, x: Tensor, total: Tensor) -> None:
        store_rows(self.gpu, x, total, None, adds=True)

    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        out, grid = pieces(self.gpu, len(x), x)
        sizes = x.stride(0), factors.stride(0), x.shape[1]
        self.gpu.launch(scale_rows, grid, x, factors, out, *sizes, PIECE)
        return out


def store_rows(gpu: Gpu, x: Tensor, target: Tensor, rows: Tensor | None, *, adds: bool) -> None:
    """Write or add `x` to the `rows` of `target`, or to its first rows."""
    grid = (len(x) * blocks(x.shape[1], PIECE),)
    sizes = x.stride(0), target.stride(0), x.shape[1]
    gpu.launch(put_rows, grid, x, rows, target, *sizes, adds, PIECE)


def pieces(gpu: Gpu, rows: int, like: Tensor, size: int = PIECE) -> tuple[Tensor, tuple[int]]:
    """Allocate an output of `rows` rows, and return it with a grid of `size` columns a block."""
    return gpu.empty(rows, like.shape[1], dtype=like.dtype), (rows * blocks(like.shape[1], size),)


@triton.jit
def piece(width, BLOCK: tl.constexpr):
    """This block's row and columns. Blocks follow each other in the order of memory."""
    pieces = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // pieces).to(tl.int64)
    return row, tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def take_rows(x, rows, out, x_stride, width, BLOCK: tl.constexpr, SM: tl.constexpr):
    pdl.follow(SM)
    row, i = piece(width, BLOCK)
    x += tl.load(rows + row).to(tl.int64) * x_stride
    tl.store(out + row * width + i, tl.load(x + i, i < width), i < width)


@triton.jit
def put_rows(
    x, rows, target, x_stride, target_stride, width,
    ADDS: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Write rows of `x` to `target`, or add them to it if `ADDS`."""
    pdl.follow(SM)
    row, i = piece(width, BLOCK)
    values = tl.load(x + row * x_stride + i, i < width)
    target += (row if rows is None else tl.load(rows + row).to(tl.int64)) * target_stride + i
    if ADDS:
        values = values.to(tl.float32) + tl.load(target, i < width).to(tl.float32)
    tl.store(target, values, i < width)


@triton.jit
def scale_rows(
    x, factors, out, x_stride, factor_stride, width, BLOCK: tl.constexpr, SM: tl.constexpr
):
    pdl.follow(SM)
    row, i = piece(width, BLOCK)
    values = tl.load(x + row * x_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * width + i, values * tl.load(factors + row * factor_stride), i < width)

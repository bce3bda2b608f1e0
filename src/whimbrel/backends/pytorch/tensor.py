"""Copies, sums and scales of rows in PyTorch."""

import torch
from numpy.typing import DTypeLike
from torch import Tensor

from whimbrel.backends.pytorch.arrays import torch_type
from whimbrel.backends.pytorch.context import TorchOps
from whimbrel.ops.tensor import TensorOps


class TorchTensor(TorchOps, TensorOps):
    def scratch(self, rows: int, width: int, dtype: DTypeLike | None = None) -> Tensor:
        kind = self.context.dtype if dtype is None else torch_type(dtype)
        return torch.empty(rows, width, dtype=kind, device=self.context.device)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def put_rows(self, x: Tensor, target: Tensor, rows: Tensor | None = None) -> None:
        target[slice(None) if rows is None else rows] = x.to(target.dtype)

    def add(self, x: Tensor, total: Tensor) -> None:
        total += x

    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        return (x * factors).to(x.dtype)

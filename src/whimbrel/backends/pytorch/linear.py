"""GEMMs and embeddings in PyTorch. Quantised rows are dequantised anew for each GEMM."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from whimbrel.backends.pytorch.activation import TorchActivation, apply_soft_cap
from whimbrel.backends.pytorch.context import TorchOps, pieces
from whimbrel.backends.pytorch.packing import Matrix, pack
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import Activation
from whimbrel.ops.linear import LinearOps
from whimbrel.ops.weights import Weight


@dataclass
class TorchLinear(TorchOps, LinearOps):
    activation: TorchActivation

    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Matrix:
        return pack(self.context, parts, quantization)

    def pack_stack(
        self,
        count: int,
        matrices: Iterable[Sequence[Weight]],
        *,
        quantization: Quantization | None = None,
    ) -> list[Matrix]:
        return [pack(self.context, parts, quantization) for parts in matrices]

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        rows = table.expand(tokens).float() * scale
        if table.input_order is not None:
            rows = rows[:, table.input_order.argsort()]
        return rows.to(self.context.dtype)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.input_order is not None:
            x = x[:, weight.input_order]
        out = x.new_empty(len(x), weight.rows)
        for rows in pieces(weight.rows, weight.columns) if len(x) else ():
            bias = None if weight.bias is None else weight.bias[rows].to(x.dtype)
            out[:, rows] = torch.nn.functional.linear(x, weight.expand(rows).to(x.dtype), bias)
        return out

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        return self.activation.gate_halves(self.linear(x, weight), activation)

    def logits(
        self, x: Tensor, weight: Matrix, scale: float = 1.0, soft_cap: float | None = None
    ) -> Tensor:
        return apply_soft_cap(self.linear(x.float(), weight) * scale, soft_cap)

    def grouped_linear(self, x: Tensor, weight: list[Matrix]) -> Tensor:
        return torch.stack([self.linear(x[:, g], each) for g, each in enumerate(weight)], dim=1)

"""GEMMs and embeddings in PyTorch. Quantised rows are dequantised anew for each GEMM."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from whimbrel.backends.pytorch.activation import TorchActivation, apply_soft_cap
from whimbrel.backends.pytorch.context import TorchOps, pieces
from whimbrel.backends.pytorch.packing import Matrix, pack, pack_stack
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
    ) -> Matrix:
        return pack_stack(self.context, count, matrices, quantization)

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        rows = table.expand(tokens)
        rows = rows if scale == 1 else rows.float() * scale
        if table.input_order is not None:
            rows = rows[:, table.input_order.argsort()]
        return rows.to(self.context.dtype)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.input_order is not None:
            x = x[:, weight.input_order]

        def product(rows: slice) -> Tensor:
            bias = None if weight.bias is None else weight.bias[rows].to(x.dtype)
            return torch.nn.functional.linear(x, weight.expand(rows).to(x.dtype), bias)

        if not len(x):
            return x.new_empty(0, weight.rows)
        if _is_ready(weight, x):
            return product(slice(None))
        return _joined([product(rows) for rows in pieces(weight.rows, weight.columns)], dim=1)

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        return self.activation.gate_halves(self.linear(x, weight), activation)

    def logits(
        self, x: Tensor, weight: Matrix, scale: float = 1.0, soft_cap: float | None = None
    ) -> Tensor:
        # cuBLAS can give float32 from 16-bit factors. Elsewhere the weight is widened first.
        widens = x.is_cuda and torch.version.cuda and x.dtype != torch.float32
        if widens and len(x) and _is_ready(weight, x):
            logits = torch.mm(x, weight.by_row["codes"].T, out_dtype=torch.float32)
            logits = logits if weight.bias is None else logits + weight.bias
        else:
            logits = self.linear(x.float(), weight)
        return apply_soft_cap(logits if scale == 1 else logits * scale, soft_cap)

    def grouped_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return self.batched(x.transpose(0, 1), weight).transpose(0, 1).contiguous()

    def batched(self, x: Tensor, stack: Matrix, chosen: Tensor | None = None) -> Tensor:
        """Multiply each of `[count, tokens, columns]` by its matrix: `[count, tokens, rows]`.

        The matrices are the whole stack in order, or those `chosen` `[count]`.
        """
        if stack.input_order is not None:
            orders = stack.input_order if chosen is None else stack.input_order[chosen]
            x = x.gather(2, orders[:, None].long().expand(x.shape))

        def product(part: slice) -> Tensor:
            own = part if chosen is None else chosen[part]
            weights = stack.expand(own).to(x.dtype).mT
            if stack.bias is None:
                return torch.bmm(x[part], weights)
            return torch.baddbmm(stack.bias[own][:, None].to(x.dtype), x[part], weights)

        if not x.numel():
            return x.new_empty(*x.shape[:2], stack.rows)
        if chosen is None and _is_ready(stack, x):
            return product(slice(None))
        return _joined([product(part) for part in pieces(len(x), stack.rows * stack.columns)], 0)


def _is_ready(weight: Matrix, x: Tensor) -> bool:
    """Whether `x` can be multiplied by the weight as it is stored, with no copy."""
    return weight.format == "dense" and weight.by_row["codes"].dtype == x.dtype


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

"""GEMMs and embeddings in NumPy. Weights are held dequantised, in float32."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from whimbrel.backends.reference.activation import ReferenceActivation, apply_soft_cap
from whimbrel.backends.reference.rounding import quantize, round_activations
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import Activation
from whimbrel.ops.linear import LinearOps
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import (
    MXFP4_GROUP,
    NVFP4_GROUP,
    Dense,
    GroupedInt,
    Lattice,
    Mxfp4,
    Nvfp4,
    RowLevel,
    Weight,
)

_LARGEST_BLOCK = 128  # of the activations that share a scale, however large the weight's groups


@dataclass(frozen=True)
class Matrix:
    """A dequantised weight, and how the CPU's integer GEMM would round its inputs."""

    values: Array  # [rows, columns], float32
    bias: Array  # [rows]
    integer_group: int | None  # if set, activations are rounded to int8 in such groups
    input_order: Array | slice  # the order of the columns in those groups


@dataclass
class ReferenceLinear(LinearOps):
    dtype: np.dtype[Any]

    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Matrix:
        parts = [self._convert(part, quantization) for part in parts]
        first, group, order = parts[0], None, None
        if isinstance(first, GroupedInt):
            group, order = min(first.group_size, _LARGEST_BLOCK), first.input_order
            if isinstance(first.scales, RowLevel):
                group = first.shape[1]
        elif isinstance(first, Lattice):
            group = first.group_size
        elif isinstance(first, Mxfp4):
            group = MXFP4_GROUP
        elif isinstance(first, Nvfp4):
            group = NVFP4_GROUP
        biases = [np.zeros(p.shape[0]) if p.bias is None else p.bias for p in parts]
        values = np.concatenate([part.dequantize() for part in parts])
        bias = np.concatenate(biases).astype(np.float32)
        group = None if self.dtype == np.float32 else group
        return Matrix(values, bias, group, slice(None) if order is None else order)

    def pack_stack(
        self,
        count: int,
        matrices: Iterable[Sequence[Weight]],
        *,
        quantization: Quantization | None = None,
    ) -> list[Matrix]:
        return [self.pack(parts, quantization=quantization) for parts in matrices]

    def _convert(self, weight: Weight, quantization: Quantization | None) -> Weight:
        if not isinstance(weight, Dense):
            return weight
        if quantization:
            return quantize(weight, quantization)
        return replace(weight, values=weight.values.astype(self.dtype, copy=False))

    def embed(self, tokens: Array, table: Matrix, scale: float = 1.0) -> Array:
        rows: Array = table.values[tokens] * np.float32(scale)
        return rows

    def linear(self, x: Array, weight: Matrix) -> Array:
        order = weight.input_order
        x = x[:, order]
        if weight.integer_group:
            x = round_activations(x, weight.integer_group)
        y: Array = x @ weight.values[:, order].T + weight.bias
        return y.astype(np.float32, copy=False)

    def gated_linear(self, x: Array, weight: Matrix, activation: Activation) -> Array:
        gate, up = np.split(self.linear(x, weight), 2, axis=1)
        return ReferenceActivation().gate(gate, up, activation)

    def logits(
        self, x: Array, weight: Matrix, scale: float = 1.0, soft_cap: float | None = None
    ) -> Array:
        return apply_soft_cap(self.linear(x, weight) * np.float32(scale), soft_cap)

    def grouped_linear(self, x: Array, weight: list[Matrix]) -> Array:
        return np.stack([self.linear(x[:, g], each) for g, each in enumerate(weight)], axis=1)

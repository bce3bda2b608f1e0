"""Puts weights on a PyTorch device at their stored size, and expands rows of them to floats."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from whimbrel.backends.pytorch import encodings
from whimbrel.backends.pytorch.arrays import to_device
from whimbrel.backends.pytorch.context import TorchContext, pieces
from whimbrel.backends.pytorch.rounding import quantize
from whimbrel.core.errors import CheckpointError, SettingsError
from whimbrel.core.settings import Quantization
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import (
    MXFP4_GROUP,
    NVFP4_GROUP,
    BlockFp8,
    Dense,
    GroupedInt,
    Lattice,
    Mxfp4,
    Nvfp4,
    TwoLevel,
    Weight,
    take_rows,
)


@dataclass(frozen=True)
class Matrix:
    """A weight `[rows, columns]` on the device: plain floats, or `(code − zero) · scale + offset`.

    `by_row` holds `codes` and, if the format has them, `scales`, `zeros` and `offsets` for each
    group, and `outer_scales` and `outer_offsets` for each super-group, or `row_scales`. Their first
    axis is the row. A stack of matrices has one more axis before that, as have its `bias` and
    `input_order`.
    """

    format: Literal["dense", "int4", "int8", "fp8", "mxfp4", "nvfp4"]
    columns: int
    by_row: dict[str, Tensor]
    group: int = 0  # columns to a scale
    zero: int = 0  # of every group, if there are no `zeros`
    bias: Tensor | None = None  # [rows], float32
    input_order: Tensor | None = None  # [columns]: column k multiplies x[input_order[k]]
    levels: Tensor | None = None  # [16], float32: what int4's codes stand for, if not themselves

    @property
    def rows(self) -> int:
        return self.by_row["codes"].shape[-2]

    def __len__(self) -> int:
        """The rows of a matrix, or the matrices of a stack."""
        return len(self.by_row["codes"])

    def at(self, index: int) -> "Matrix":
        """A view of one matrix of a stack. A matrix that is no stack gives itself."""
        if self.by_row["codes"].ndim == 2:
            return self
        by_row = {name: part[index] for name, part in self.by_row.items()}
        bias, order = (it if it is None else it[index] for it in (self.bias, self.input_order))
        return replace(self, by_row=by_row, bias=bias, input_order=order)

    def expand(self, rows: slice | Tensor) -> Tensor:
        """Dequantise some rows, or a stack's matrices, with their columns as stored.

        The result is float32, but floats keep their type.
        """
        parts = {name: part[rows] for name, part in self.by_row.items()}

        def factors(name: str) -> Tensor:
            inner = encodings.per_column(parts[name], self.group, self.columns)
            if (outer := parts.get(f"outer_{name}")) is None:
                return inner
            return inner * encodings.per_column(
                outer, self.columns // outer.shape[-1], self.columns
            )

        codes = parts["codes"]
        if self.format == "dense":
            return codes
        if self.format == "fp8":
            return encodings.from_fp8(codes) * factors("scales")
        if self.format == "mxfp4":
            parts["scales"] = encodings.power_of_two(parts["scales"])
        elif self.format == "nvfp4":
            parts["scales"] = encodings.from_fp8(parts["scales"]) * parts["row_scales"][..., None]
        if self.format in ("mxfp4", "nvfp4"):
            return encodings.from_fp4(encodings.unpack_nibbles(codes)) * factors("scales")
        codes = encodings.unpack_nibbles(codes) if self.format == "int4" else codes
        values = codes.float() if self.levels is None else self.levels[codes.int()]
        values -= factors("zeros") if "zeros" in parts else self.zero
        values *= factors("scales")
        return values + factors("offsets") if "offsets" in parts else values


def pack(
    context: TorchContext, parts: Sequence[Weight], quantization: Quantization | None
) -> Matrix:
    """Join weights of one `kind` along their rows. A large one is converted in pieces."""
    with _room_on(context):
        converted = [
            _convert(context, take_rows(part, rows), quantization)
            for part in parts
            for rows in pieces(*part.shape)
        ]
        by_row = {
            name: torch.cat([each.by_row[name] for each in converted])
            for name in converted[0].by_row
        }
    matrix = replace(converted[0], by_row=by_row)
    if any(part.bias is not None for part in parts):
        biases = [np.zeros(part.shape[0]) if part.bias is None else part.bias for part in parts]
        bias = np.concatenate([each.astype(np.float32) for each in biases])
        matrix = replace(matrix, bias=to_device(bias, context.device))
    if isinstance(first := parts[0], GroupedInt) and first.input_order is not None:
        matrix = replace(matrix, input_order=to_device(first.input_order, context.device))
    return matrix


def pack_stack(
    context: TorchContext,
    count: int,
    matrices: Iterable[Sequence[Weight]],
    quantization: Quantization | None,
) -> Matrix:
    """Stack `count` matrices of one shape and `kind`, which are converted one at a time."""
    by_row: dict[str, Tensor] = {}
    bias, orders = None, []
    for index, parts in enumerate(matrices):
        matrix = pack(context, parts, quantization)
        for name, part in matrix.by_row.items():
            if name not in by_row:
                with _room_on(context):
                    by_row[name] = part.new_empty(count, *part.shape)
            by_row[name][index] = part
        if matrix.bias is not None:
            bias = matrix.bias.new_zeros(count, matrix.rows) if bias is None else bias
            bias[index] = matrix.bias
        if matrix.input_order is not None:
            orders.append(matrix.input_order)
    order = torch.stack(orders) if orders else None
    return replace(matrix, by_row=by_row, bias=bias, input_order=order)


@contextmanager
def _room_on(context: TorchContext) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SettingsError(
            f"the weights do not fit on {context.device}: use a smaller model or format"
        ) from None


def _convert(context: TorchContext, weight: Weight, quantization: Quantization | None) -> Matrix:
    def upload(**arrays: Array | TwoLevel | int | None) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, array in arrays.items():
            if isinstance(array, TwoLevel):
                tensors |= upload(**{name: array.inner, f"outer_{name}": array.outer})
            elif isinstance(array, np.ndarray):
                tensors[name] = to_device(array, context.device)
        return tensors

    columns = weight.shape[1]
    match weight:
        case Dense():
            values = to_device(weight.values, context.device)
            if quantization:
                return _quantized(values, quantization)
            return Matrix("dense", columns, {"codes": values.to(context.dtype)})
        case GroupedInt(codes, bits, group, scales, zeros, offsets):
            by_row = upload(codes=codes, scales=scales, zeros=zeros, offsets=offsets)
            zero = zeros if isinstance(zeros, int) else 0
            matrix = Matrix("int4" if bits <= 4 else "int8", columns, by_row, group, zero)
            if weight.levels is None:
                return matrix
            return replace(
                matrix, levels=to_device(np.array(weight.levels, np.float32), context.device)
            )
        case Lattice():
            return _convert(context, weight.as_integers(), None)
        case BlockFp8():
            by_row = upload(codes=weight.values.view(np.uint8), scales=weight.scales)
            return Matrix("fp8", columns, by_row, weight.group_size)
        case Mxfp4():
            by_row = upload(codes=weight.codes, scales=weight.exponents)
            return Matrix("mxfp4", columns, by_row, MXFP4_GROUP)
        case Nvfp4(codes, scales, row_scales):
            by_row = upload(codes=codes, scales=scales.view(np.uint8), row_scales=row_scales)
            return Matrix("nvfp4", columns, by_row, NVFP4_GROUP)


def _quantized(values: Tensor, scheme: Quantization) -> Matrix:
    columns = values.shape[1]
    if scheme == "int4" and columns % 2:
        raise CheckpointError(f"int4 needs matrices of even width, not {columns}: use int8")
    rounded = quantize(values, scheme)
    codes = encodings.pack_nibbles(rounded.codes) if scheme == "int4" else rounded.codes
    # The scales of integers were rounded to float16.
    by_row = {
        "codes": codes,
        "scales": rounded.scales if scheme == "fp8" else rounded.scales.half(),
    }
    if isinstance(rounded.zeros, int):
        return Matrix(scheme, columns, by_row, rounded.group, rounded.zeros)
    return Matrix(scheme, columns, by_row | {"zeros": rounded.zeros.byte()}, rounded.group)

"""Packs weights into the layout that `csrc/ops/linear/weights.h` describes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from whimbrel import _native
from whimbrel._native import Codes, Field, Scales
from whimbrel.backends.cpu.lattice import grid_entries, lattice_words
from whimbrel.core.errors import CheckpointError
from whimbrel.core.settings import Quantization
from whimbrel.ops.host import give_back
from whimbrel.ops.tensor import FLOAT8, Array, on_host
from whimbrel.ops.weights import (
    MXFP4_GROUP,
    NVFP4_GROUP,
    BlockFp8,
    Dense,
    Grid,
    GroupedInt,
    Lattice,
    Mxfp4,
    Nvfp4,
    RowLevel,
    TwoLevel,
    Weight,
    is_group_size,
    load_time_group,
)

_PANEL = 16
_FLOAT_BLOCK = 32
_LARGEST_BLOCK = 128
_LEVEL_ZERO = 128  # the kernels take codes unsigned


@dataclass
class _Part:
    """Some rows of a matrix, as the native packer takes them."""

    codes: Codes
    scales: Scales
    block: int
    zero: int = 0
    fields: dict[Field, Array] = field(default_factory=dict)
    levels: tuple[int, ...] = tuple(range(16))  # of `table4` codes
    grid: Grid | None = None
    sign_span: int = 0

    @property
    def format(self) -> object:
        return vars(self) | {"fields": self.fields.keys() - {Field.bias}}


class Packer:
    """Packs weights for the C++ kernels, quantising them first if asked, and counts the bytes."""

    def __init__(self, cpu: _native.Cpu, dtype: np.dtype[Any]) -> None:
        self._cpu, self.dtype = cpu, dtype
        self.nbytes = 0  # packed so far

    def pack(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        gated: bool,
        quantization: Quantization | None,
    ) -> _native.Matrix:
        """Pack `count` matrices of one shape and format, each given as parts of its rows."""
        matrix, first_format, orders = None, None, []
        for expert, weights in zip(range(count), experts, strict=True):
            rows, columns = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
            row = 0
            for weight in weights:
                part = _describe(self._convert(weight, quantization))
                if matrix is None:
                    has_bias = any(weight.bias is not None for weight in weights)
                    matrix = self._allocate(part, (count, rows, columns), has_bias, gated)
                    first_format = part.format
                if part.format != first_format or rows != matrix.rows:
                    raise ValueError(
                        "weights of different formats or shapes cannot be packed as one"
                    )
                for name, values in part.fields.items():
                    self._cpu.pack(matrix, expert, row, name, _as_bytes(values))
                row += weight.shape[0]
            orders.append(getattr(weights[0], "input_order", None))
        if matrix is None:
            raise ValueError("there is nothing to pack")
        if any(order is not None for order in orders):
            natural = np.arange(matrix.columns)
            stacked = [natural if order is None else order for order in orders]
            matrix.set_input_order(np.array(stacked, np.int32))
        return matrix

    def allocate_rounded(
        self, count: int, parts: Sequence[Weight], gated: bool, round: Callable[[Dense], Weight]
    ) -> _native.Matrix:
        """Allocate `count` matrices like `parts`, of zeros, in the format that `round` gives."""
        rows, columns = sum(part.shape[0] for part in parts), parts[0].shape[1]
        one_row = _describe(round(Dense(np.zeros((1, columns), np.float32))))
        has_bias = any(part.bias is not None for part in parts)
        return self._allocate(one_row, (count, rows, columns), has_bias, gated)

    def overwrite(
        self,
        matrix: _native.Matrix,
        expert: int,
        row: int,
        weight: Weight,
        quantization: Quantization | None,
    ) -> bool:
        """Pack `weight` over some rows of `matrix`, and return whether that had to move."""
        if isinstance(weight, Dense):
            weight = Dense(on_host(weight.values))
        weight, moves = self._convert(weight, quantization), False
        if isinstance(weight, Dense) and weight.values.dtype.name != matrix.codes.name:
            # Only the exact mode keeps weights in their stored type, which may now be too narrow.
            if moves := matrix.codes != Codes.float32:
                self._widen(matrix)
            weight = Dense(weight.dequantize())
        for name, values in _describe(weight).fields.items():
            self._cpu.pack(matrix, expert, row, name, _as_bytes(values))
        return moves

    def overwrite_bias(self, matrix: _native.Matrix, expert: int, row: int, bias: Array) -> None:
        self._cpu.pack(matrix, expert, row, Field.bias, _as_bytes(bias[:, None]))

    def _widen(self, matrix: _native.Matrix) -> None:
        """Move a matrix of 16-bit floats to new memory, in float32."""
        old, codes = matrix.bytes(), matrix.codes
        self._cpu.reallocate_float32(matrix)
        new, size = matrix.bytes(), 2 * _PANEL * (matrix.columns + -matrix.columns % _FLOAT_BLOCK)
        lane = 2 if codes == Codes.bfloat16 else 1  # inputs
        values = old[:, :size].view(codes.name).reshape(len(old), -1, _PANEL, lane)
        new[:, : 2 * size].view(np.float32)[...] = values.swapaxes(2, 3).reshape(len(old), -1)
        if matrix.has_bias:
            new[:, 2 * size :][:, : 4 * _PANEL] = old[:, size:][:, : 4 * _PANEL]
        give_back(old)

    def _allocate(
        self, part: _Part, shape: tuple[int, int, int], has_bias: bool, gated: bool
    ) -> _native.Matrix:
        matrix = self._cpu.new_matrix(
            *shape,
            part.codes,
            part.scales,
            part.block,
            part.zero,
            has_zeros=Field.zeros in part.fields,
            has_offsets=Field.offsets in part.fields or Field.outer_offsets in part.fields,
            has_bias=has_bias,
            gated=gated,
            levels=np.array(part.levels, np.uint8),
            grid=grid_entries(part.grid) if part.grid else np.empty(0, np.uint16),
            run=part.grid.runs.shape[1] if part.grid else 0,
            sign_span=part.sign_span,
        )
        self.nbytes += matrix.nbytes
        return matrix

    def _convert(self, weight: Weight, quantization: Quantization | None) -> Weight:
        if not isinstance(weight, Dense):
            return weight
        if quantization:
            return self.quantize(weight, quantization)
        if self.dtype == np.float32:
            return weight  # the kernels widen 16-bit weights exactly
        return replace(weight, values=weight.values.astype(self.dtype, copy=False))

    def quantize(self, weight: Dense, scheme: Quantization) -> GroupedInt | BlockFp8:
        """Round a float weight to the codes that the reference back end picks."""
        columns = weight.shape[1]
        if scheme == "int4" and columns % 2:
            raise CheckpointError(f"int4 needs matrices of even width, not {columns}: use int8")
        group = columns if scheme == "fp8" else load_time_group(scheme, columns)
        element = _native.Element[weight.values.dtype.name]
        try:
            codes, scales, zeros = self._cpu.round_weights(
                _as_bytes(weight.values), element, _native.Scheme[scheme], group
            )
        except ValueError as error:
            raise CheckpointError(
                f"cannot round a matrix of {weight.shape} to {scheme}: {error}"
            ) from error
        if scheme == "fp8":
            return BlockFp8(codes.view(FLOAT8), group, scales, weight.bias)
        if scheme == "int8":
            return GroupedInt(codes, 8, group, scales.astype(np.float16), 128, bias=weight.bias)
        return GroupedInt(codes, 4, group, scales.astype(np.float16), zeros, bias=weight.bias)


def _describe(weight: Weight) -> _Part:
    """Translate a weight into the fields that the native packer takes."""
    match weight:
        case Dense():
            part = _Part(Codes[weight.values.dtype.name], Scales.none, _FLOAT_BLOCK)
            part.fields[Field.codes] = weight.values
        case Mxfp4():
            part = _Part(Codes.fp4, Scales.exponent, MXFP4_GROUP)
            part.fields = {Field.codes: weight.codes, Field.scales: weight.exponents}
        case Nvfp4():
            part = _Part(Codes.fp4, Scales.float8, NVFP4_GROUP)
            part.fields = {Field.codes: weight.codes, Field.scales: weight.scales}
            part.fields[Field.outer_scales] = weight.row_scales[:, None]
        case Lattice():
            part = _Part(Codes.lattice, Scales.none, weight.group_size, _LEVEL_ZERO)
            part.levels, part.grid = _unsigned(weight.grid.levels), weight.grid
            part.sign_span = weight.sign_span
            part.fields[Field.codes] = lattice_words(weight)
        case BlockFp8():
            part = _Part(Codes.float8, Scales.float32, _block_size(weight))
            scales = _per_block(weight, weight.scales.astype(np.float32, copy=False))
            part.fields = {Field.codes: weight.values, Field.scales: scales}
        case GroupedInt():
            part = _describe_integers(weight)
    if weight.bias is not None:
        part.fields[Field.bias] = weight.bias.astype(np.float32, copy=False)[:, None]
    return part


def _describe_integers(weight: GroupedInt) -> _Part:
    part = _Part(Codes[f"int{weight.bits}"], Scales.two_level, _block_size(weight))
    part.fields[Field.codes] = weight.codes
    if weight.bits == 4 and part.block < 32:  # int4's kernels take 32 inputs at a time
        part.codes = Codes.table4
    if weight.levels:
        part.codes, part.levels, part.zero = Codes.table4, _unsigned(weight.levels), _LEVEL_ZERO
    elif isinstance(weight.zeros, int):
        part.zero = weight.zeros
    else:
        part.fields[Field.zeros] = _per_block(weight, weight.zeros)

    # BF16 reaches values that float16 does not, so it is widened.
    fits_float16 = all(
        getattr(f, "dtype", np.float16) == np.float16 for f in (weight.scales, weight.offsets)
    )
    for inner, outer, factors in (
        (Field.scales, Field.outer_scales, weight.scales),
        (Field.offsets, Field.outer_offsets, weight.offsets),
    ):
        if isinstance(factors, TwoLevel):
            part.fields |= {inner: factors.inner, outer: factors.outer}
        elif factors is not None:
            part.scales = Scales.float16 if fits_float16 else Scales.float32
            part.fields[inner] = _per_block(weight, factors.astype(part.scales.name, copy=False))
    if isinstance(weight.scales, RowLevel):
        part.scales = Scales.integers
        del part.fields[Field.outer_offsets]
    if weight.bits == 2 and Field.outer_offsets in part.fields:
        part.scales = Scales.nibbles
        offsets = part.fields.pop(Field.offsets).view(np.uint8)
        part.fields[Field.scales] = part.fields[Field.scales].view(np.uint8) | offsets << 4
    return part


def _unsigned(levels: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(level + _LEVEL_ZERO for level in levels)


def _block_size(weight: GroupedInt | BlockFp8) -> int:
    """The number of inputs that share an activation scale.

    It is the group size, cut or padded to a size that the kernels have.
    """
    if not is_group_size(weight.group_size, weight.shape[1]):
        raise ValueError(f"groups of {weight.group_size} inputs are not supported")
    return next((size for size in (16, 32, 64) if weight.group_size <= size), _LARGEST_BLOCK)


def _per_block(weight: GroupedInt | BlockFp8, per_group: Array) -> Array:
    """Repeat the value of a large group for each of its blocks."""
    if weight.group_size <= _LARGEST_BLOCK:
        return per_group
    return per_group[:, np.arange(0, weight.shape[1], _LARGEST_BLOCK) // weight.group_size]


def _as_bytes(values: Array) -> Array:
    return np.ascontiguousarray(values).view(np.uint8)

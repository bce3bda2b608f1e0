"""Puts weights on the GPU, in the layouts that `linear.kernels.weights` reads."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.pytorch.arrays import to_device
from whimbrel.backends.pytorch.rounding import Codes, quantize
from whimbrel.core.errors import SettingsError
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

Format = Literal["dense", "int4", "int4-16", "table4", "int8", "fp8", "mxfp4", "nvfp4"]
"""`int4-16` is int4 in groups of 16, and `table4` has four bits that choose one of 16 levels."""

PANEL = 128
"""Quantised rows are padded to a multiple of this many columns, and no group is wider."""

_SLICE = 2**25  # weights converted at a time, which bounds the memory that loading needs


@dataclass(frozen=True)
class Matrix:
    """Packed weights on the GPU: a stack of one matrix, or of one for each expert."""

    format: Format
    columns: int
    values: Tensor  # [stack, rows, columns] floats, or [stack, rows, words] int32
    group: int = 0  # columns to a scale
    scales: Tensor | None = None  # [stack, groups, rows]
    offsets: Tensor | None = None  # the same; None where they are zero, or paired with the scales
    bias: Tensor | None = None  # [stack, rows], float32
    input_order: Tensor | None = None  # [stack, columns], int32
    input_scales: Tensor | None = None  # [stack, columns], BF16: if inputs are scaled and rotated
    has_row_scales: bool = False  # whether all of a row's scales are the same
    outer_scales: Tensor | None = None  # [stack, 1, rows], float32: NVFP4's, for each row
    levels: str = ""  # table4's signed bytes, in hex, which a kernel can take as a constant
    _paired: dict[torch.dtype, "Matrix"] = field(default_factory=dict, init=False, repr=False)

    @property
    def experts(self) -> int:
        return len(self.values)

    @property
    def rows(self) -> int:
        return self.values.shape[1]

    @property
    def width(self) -> int:
        """The number of columns, padding included."""
        return self.columns if self.scales is None else self.scales.shape[1] * self.group

    @property
    def nbytes(self) -> int:
        parts = self.values, self.scales, self.offsets, self.outer_scales
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def is_paired(self) -> bool:
        return self.scales is not None and self.scales.dtype == torch.int32

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    def one(self, index: int) -> "Matrix":
        """A view of matrix `index` of the stack."""
        views: dict[str, Any] = {name: it[index : index + 1] for name, it in self.tensors.items()}
        return replace(self, **views)

    def paired(self, dtype: torch.dtype) -> "Matrix":
        """The layout for inputs of `dtype`. For 16 bits, int4's scale and offset share a word."""
        if self.format not in ("int4", "int4-16") or dtype.itemsize != 2 or self.offsets is None:
            return self
        if dtype not in self._paired:
            assert self.scales is not None
            pairs = torch.stack([self.scales, self.offsets], dim=-1).to(dtype)
            self._paired[dtype] = replace(
                self, scales=pairs.view(torch.int32)[..., 0], offsets=None
            )
        return self._paired[dtype]


@contextmanager
def allocating_weights(gpu: Gpu) -> Iterator[None]:
    """Report a lack of memory within the block as that of a model which is too large."""
    try:
        yield
    except torch.OutOfMemoryError:
        loaded = torch.cuda.memory_allocated(gpu.device)
        raise SettingsError(
            f"the {gpu.name} is full after {loaded / 2**30:.1f} GiB of weights, with "
            "more to come: use a smaller model or format"
        ) from None


@dataclass(frozen=True)
class Packer:
    """Converts a checkpoint's weights into a `Matrix`, a slice of rows at a time."""

    device: torch.device
    dtype: torch.dtype
    quantization: Quantization | None

    def stack(self, count: int, experts: Iterable[Sequence[Weight]]) -> Matrix:
        """Pack `count` matrices. Each slice is written in place, so no matrix is held twice."""
        whole = bias = None
        orders = []
        for index, parts in enumerate(experts):
            rows, first = sum(part.shape[0] for part in parts), 0
            for part in parts:
                if part.bias is not None:
                    bias = torch.zeros(count, rows, device=self.device) if bias is None else bias
                    bias[index, first : first + part.shape[0]] = self._upload(part.bias)
                step = max(_SLICE // part.shape[1], 1)
                for start in range(0, part.shape[0], step):
                    piece = self._convert(part, slice(start, start + step))
                    whole = whole or _room_for(piece, count, rows)
                    _place(piece, whole, index, slice(first, first + piece.rows))
                    first += piece.rows
            if isinstance(parts[0], GroupedInt) and parts[0].input_order is not None:
                orders.append(parts[0].input_order)
        assert whole is not None
        order = self._upload(np.stack(orders)) if orders else None
        return replace(whole, bias=bias, input_order=order)

    def allocate(self, count: int, parts: Sequence[Weight]) -> Matrix:
        """Return what `stack` would for `count` matrices of floats like `parts`, but with zeros."""
        rows, columns = sum(part.shape[0] for part in parts), parts[0].shape[1]
        piece = self._convert(Dense(np.zeros((1, columns), np.float32)), slice(None))
        has_bias = any(part.bias is not None for part in parts)
        bias = torch.zeros(count, rows, device=self.device) if has_bias else None
        whole = replace(_room_for(piece, count, rows), bias=bias)
        for tensor in whole.tensors.values():
            tensor.zero_()
        return whole

    def overwrite(self, whole: Matrix, index: int, row: int, weight: Weight) -> None:
        """Pack `weight` over the rows from `row` on of matrix `index`."""
        step = max(_SLICE // weight.shape[1], 1)
        for start in range(0, weight.shape[0], step):
            piece = self._convert(weight, slice(start, start + step))
            _place(piece, whole, index, slice(row + start, row + start + piece.rows))

    def _convert(self, weight: Weight, rows: slice) -> Matrix:
        match weight:
            case Dense():
                values = self._upload(weight.values[rows])
                if self.quantization:
                    return self._lay_out(quantize(values, self.quantization))
                return Matrix("dense", weight.shape[1], values.to(self.dtype)[None])
            case GroupedInt():
                levels = np.array(weight.levels or (), np.int8).tobytes().hex()
                return replace(self._lay_out(self._integers(weight, rows)), levels=levels)
            case Lattice():
                piece = cast(Lattice, take_rows(weight, rows))
                return self._convert(piece.as_integers(), slice(None))
            case Nvfp4():
                codes = _nibbles(self._upload(weight.codes[rows]))
                scales = self._upload(weight.scales[rows].view(np.int8))
                matrix = self._lay_out(Codes("nvfp4", codes, NVFP4_GROUP, scales))
                outer = self._upload(weight.row_scales[rows])
                return replace(matrix, outer_scales=outer[None, None])
            case BlockFp8():
                codes = self._upload(weight.values[rows].view(np.uint8))
                scales = self._upload(weight.scales[rows]).float()
                return self._lay_out(Codes("fp8", codes, weight.group_size, scales))
            case Mxfp4():
                codes = _nibbles(self._upload(weight.codes[rows]))
                exponents = self._upload(weight.exponents[rows])
                return self._lay_out(Codes("mxfp4", codes, MXFP4_GROUP, exponents))

    def _integers(self, weight: GroupedInt, rows: slice) -> Codes:
        def factors(values: Array | TwoLevel) -> Tensor:
            if isinstance(values, TwoLevel):
                values = TwoLevel(values.inner[rows], values.outer[rows]).expand()
                return self._upload(values)
            return self._upload(values[rows]).float()

        codes = self._upload(weight.codes[rows])
        zeros = weight.zeros if isinstance(weight.zeros, int) else factors(weight.zeros)
        offsets = None if weight.offsets is None else factors(weight.offsets)
        parts = weight.group_size, factors(weight.scales)
        if weight.bits > 4:
            return Codes("int8", codes, *parts, zeros, offsets)
        if weight.levels:
            return Codes("table4", _nibbles(codes), *parts, zeros, offsets)
        # Narrower codes move to the middle, which keeps their offsets and so their rounding small.
        shift = 8 - 2 ** (weight.bits - 1)
        return Codes("int4", _nibbles(codes) + shift, *parts, zeros + shift, offsets)

    def _lay_out(self, source: Codes) -> Matrix:
        """Lay out codes for the kernels. An integer means `(code − middle) · scale + offset`."""
        codes, scales, zeros, offsets = source.codes, source.scales, source.zeros, source.offsets
        columns = codes.shape[1]
        if source.format == "int8" and isinstance(zeros, int) and zeros in (16, 32, 128):
            codes = codes + (128 - zeros)  # the zeros of symmetric codes, which need no offsets
        elif source.format in ("int4", "int8"):
            shift = ((8 if source.format == "int4" else 128) - zeros) * scales
            offsets = shift if offsets is None else offsets + shift

        codes = pad(codes, (0, -columns % PANEL))
        group = source.group if source.group in (16, 32, 64) else PANEL
        starts = torch.arange(0, codes.shape[1], group, device=self.device)
        groups = starts.clamp(max=columns - 1) // source.group
        return Matrix(
            "int4-16" if (source.format, group) == ("int4", 16) else source.format,
            columns,
            _words(codes, 8 if source.format in ("int8", "fp8") else 4)[None],
            group,
            scales.T[groups][None],
            None if offsets is None else offsets.T[groups][None],
            has_row_scales=source.group >= columns,
        ).paired(self.dtype)

    def _upload(self, array: Array) -> Tensor:
        return to_device(array, self.device)


def _words(codes: Tensor, bits: int) -> Tensor:
    """`[rows, columns]` bytes → `[rows, words]`, in the order that `kernels.weights` describes."""
    rows = len(codes)
    runs = codes.view(rows, -1, 4, 16 // bits, 4, 2).permute(0, 1, 4, 2, 3, 5)
    if bits == 4:
        nibbles = runs.transpose(-1, -2).reshape(rows, -1)
        runs = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    return runs.reshape(rows, -1).view(torch.int32)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)


def _room_for(piece: Matrix, count: int, rows: int) -> Matrix:
    """Allocate a stack of `count` matrices of `rows` rows, in the format of `piece`."""
    scales, offsets, outer = (
        None if factors is None else factors.new_empty(count, factors.shape[1], rows)
        for factors in _factors(piece)
    )
    values = piece.values.new_empty(count, rows, piece.values.shape[2])
    return replace(piece, values=values, scales=scales, offsets=offsets, outer_scales=outer)


def _place(piece: Matrix, whole: Matrix, index: int, rows: slice) -> None:
    whole.values[index, rows] = piece.values[0]
    for source, target in zip(_factors(piece), _factors(whole), strict=True):
        if source is not None and target is not None:
            target[index, :, rows] = source[0]


def _factors(matrix: Matrix) -> tuple[Tensor | None, ...]:
    return matrix.scales, matrix.offsets, matrix.outer_scales

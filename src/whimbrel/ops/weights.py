"""The weight formats that kernels compute with. Every checkpoint format converts to one exactly.

Each holds a matrix of `rows` outputs by `columns` inputs in host memory, with `y = x·Wᵀ + bias`.
A back end packs it into a layout of its own, after which it is dropped.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from whimbrel.ops.tensor import Array

SUPER_GROUP = 256
"""The number of columns that share one outer factor of `TwoLevel`."""

NVFP4_GROUP = 16
MXFP4_GROUP = 32
MXFP4_VALUES = np.array(
    [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32
)


class Source(NamedTuple):
    """The rows and columns of a checkpoint's matrix that a weight holds. Adapters are cut alike."""

    module: str
    shape: tuple[int, int]  # of the whole matrix
    rows: Array
    columns: slice | Array = slice(None)


class Origin(NamedTuple):
    """An array, and a function that reads the same values from their checkpoint again."""

    array: Callable[[], Array | None]  # a weak reference
    read: Callable[[], Array]


@dataclass(frozen=True, kw_only=True)
class _Sourced:
    source: Source | None = None  # only in a model that takes adapters


@dataclass(frozen=True)
class Dense(_Sourced):
    """An unquantised weight."""

    values: Array  # [rows, columns], float32, float16 or bfloat16; in an update, maybe on a GPU
    bias: Array | None = None  # [rows], as in every format
    origin: Origin | None = field(default=None, kw_only=True)

    @property
    def reader(self) -> Callable[[], Array] | None:
        """What reads `values` again, unless they have been replaced by others."""
        return self.origin.read if self.origin and self.origin.array() is self.values else None

    def read_by(self, read: Callable[[], Array]) -> Self:
        return replace(self, origin=Origin(weakref.ref(self.values), read))

    def cut_from(self, whole: "Dense", index: Any) -> Self:
        """Note that these values are `whole.values[index]`."""
        if (read := whole.reader) is None:
            return self
        return self.read_by(lambda: read()[index])

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def kind(self) -> object:
        """A value that is equal for weights that can be packed together."""
        return Dense, self.values.dtype

    def dequantize(self) -> Array:
        return self.values.astype(np.float32)


@dataclass(frozen=True)
class TwoLevel:
    """Scales or offsets of K-quants: a small integer per group, times a factor per super-group."""

    inner: Array  # [rows, groups], int8
    outer: Array  # [rows, columns / SUPER_GROUP], float16; float32 in a `Lattice`

    def expand(self) -> Array:
        repeats = self.inner.shape[1] // self.outer.shape[1]
        return self.inner * np.repeat(self.outer.astype(np.float32), repeats, axis=1)


@dataclass(frozen=True)
class RowLevel(TwoLevel):
    """The factors of calibrated int4, whose scales and offsets share one float32 for each row.

    `(code − 8) · scale + offset` is a signed byte before that is applied.
    """


@dataclass(frozen=True)
class GroupedInt(_Sourced):
    """An integer weight, with a zero point, a scale and an offset for each group of columns.

    `W[n, k] = (code − zero) · scale + offset`. The last group may be short. Scales and offsets are
    either both plain or both `TwoLevel`; with 2 bits, their inner factors are from 0 to 15. With
    `levels`, 4-bit codes stand for `levels[code]`, and the zero is 0.
    """

    codes: Array  # uint8 [rows, columns]; up to 4 bits, [rows, columns / 2], the even column low
    bits: int  # 2 to 6, or 8
    group_size: int  # 16, 32, 64, a multiple of 128, or `columns`
    scales: Array | TwoLevel  # [rows, groups], any float type
    zeros: Array | int  # [rows, groups] uint8, or one for all
    offsets: Array | TwoLevel | None = None  # [rows, groups]
    input_order: Array | None = None  # [columns] int32: column k multiplies x[input_order[k]]
    bias: Array | None = None
    levels: tuple[int, ...] | None = None  # 16, from −128 to 127

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * (2 if self.bits <= 4 else 1)

    @property
    def kind(self) -> object:
        zeros = self.zeros if isinstance(self.zeros, int) else None
        order = None if self.input_order is None else self.input_order.tobytes()
        factors = [getattr(part, "dtype", type(part)) for part in (self.scales, self.offsets)]
        return GroupedInt, self.bits, self.group_size, zeros, order, self.levels, *map(str, factors)

    def per_column(self, values: Array | TwoLevel) -> Array:
        """Repeat a value for each group `[rows, groups]` to float32 `[rows, columns]`."""
        plain = values.expand() if isinstance(values, TwoLevel) else values.astype(np.float32)
        return np.repeat(plain, self.group_size, axis=1)[:, : self.shape[1]]

    def dequantize(self) -> Array:
        """Return float32 `[rows, columns]`, with the columns in the order of the inputs."""
        codes = unpack_nibbles(self.codes) if self.bits <= 4 else self.codes
        if self.levels:
            codes = np.array(self.levels, np.int8)[codes]
        zeros = self.zeros if isinstance(self.zeros, int) else self.per_column(self.zeros)
        values: Array = (codes.astype(np.float32) - zeros) * self.per_column(self.scales)
        if self.offsets is not None:
            values += self.per_column(self.offsets)
        if self.input_order is None:
            return values
        # QEMU 7.2, which stands in for older CPUs, runs NumPy's default AVX2 sort wrongly.
        return values[:, np.argsort(self.input_order, kind="stable")]


@dataclass(frozen=True)
class BlockFp8(_Sourced):
    """An FP8 weight, with a scale for each group of columns: `W[n, k] = value · scale`.

    A scale that covers a whole tensor or tile is repeated for each of its rows.
    """

    values: Array  # [rows, columns], float8_e4m3fn
    group_size: int  # as in `GroupedInt`
    scales: Array  # [rows, groups], float32
    bias: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def kind(self) -> object:
        return BlockFp8, self.group_size

    def dequantize(self) -> Array:
        scales = np.repeat(self.scales, self.group_size, axis=1)[:, : self.shape[1]]
        values: Array = self.values.astype(np.float32) * scales
        return values


@dataclass(frozen=True)
class Mxfp4(_Sourced):
    """An MXFP4 weight: `W[n, k] = MXFP4_VALUES[code] · 2^(exponent − 127)`."""

    codes: Array  # [rows, columns / 2] uint8, the even column low
    exponents: Array  # [rows, columns / MXFP4_GROUP] uint8, below 255
    bias: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 2

    @property
    def kind(self) -> object:
        return Mxfp4

    def dequantize(self) -> Array:
        exponents = np.repeat(self.exponents.astype(np.int32) - 127, MXFP4_GROUP, axis=1)
        values: Array = np.ldexp(MXFP4_VALUES[unpack_nibbles(self.codes)], exponents)
        return values


@dataclass(frozen=True)
class Nvfp4(_Sourced):
    """An NVFP4 weight: `W[n, k] = MXFP4_VALUES[code] · (scale · row_scale)`.

    A checkpoint's scale for a whole matrix is repeated for each of its rows.
    """

    codes: Array  # [rows, columns / 2] uint8, the even column low
    scales: Array  # [rows, columns / NVFP4_GROUP], float8_e4m3fn, finite
    row_scales: Array  # [rows], float32
    bias: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 2

    @property
    def kind(self) -> object:
        return Nvfp4

    def dequantize(self) -> Array:
        scales = self.scales.astype(np.float32) * self.row_scales[:, None]
        values: Array = MXFP4_VALUES[unpack_nibbles(self.codes)] * scales.repeat(NVFP4_GROUP, 1)
        return values


@dataclass(frozen=True, eq=False)
class Grid:
    """The runs of 4-bit codes that a `Lattice` chooses from, and what each code stands for."""

    runs: Array  # uint8: [entries, 4] below 8, or [entries, 8] below 4
    levels: tuple[int, ...]  # as in `GroupedInt`

    @property
    def index_bits(self) -> int:
        return (len(self.runs) - 1).bit_length()


@dataclass(frozen=True)
class Lattice(_Sourced):
    """A vector-quantised weight: one index stands for the codes of 4 or 8 columns.

    `W[n, k] = levels[code + 8 · sign] · scale`. The inner scales are odd, from 1 to 31.
    """

    indices: Array  # [rows, runs] uint16
    grid: Grid
    signs: Array | None  # [rows, bytes]: a bit for each column or for each eight, lowest first
    group_size: int  # 16 or 32
    scales: TwoLevel
    bias: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.indices.shape[0], self.indices.shape[1] * self.grid.runs.shape[1]

    @property
    def kind(self) -> object:
        return Lattice, self.grid, self.sign_span, self.group_size

    @property
    def sign_span(self) -> int:
        """The number of columns that share a sign, or 0 if there are no signs."""
        return 0 if self.signs is None else self.shape[1] // (8 * self.signs.shape[1])

    def as_integers(self) -> GroupedInt:
        """The same values, with four bits for each and float32 scales."""
        codes = self.grid.runs.take(self.indices, axis=0).reshape(self.shape)
        if self.signs is not None:
            codes |= (
                np.unpackbits(self.signs, axis=1, bitorder="little").repeat(self.sign_span, 1) * 8
            )
        parts = pack_nibbles(codes), 4, self.group_size, self.scales.expand(), 0
        return GroupedInt(*parts, bias=self.bias, levels=self.grid.levels)

    def dequantize(self) -> Array:
        return self.as_integers().dequantize()


Weight: TypeAlias = Dense | GroupedInt | BlockFp8 | Mxfp4 | Nvfp4 | Lattice

Packed: TypeAlias = Any
"""A matrix, or a stack of experts' matrices, in a back end's own layout."""


def take_rows(weight: Weight, rows: slice | Array) -> Weight:
    """Select some output rows of a weight. Nothing is rounded, and a slice copies nothing."""

    def cut(part: Array | TwoLevel) -> Any:
        if isinstance(part, TwoLevel):
            return replace(part, inner=part.inner[rows], outer=part.outer[rows])
        return part[rows]

    by_row = {
        name: cut(part)
        for name, part in vars(weight).items()
        if name == "values" or (isinstance(part, np.ndarray | TwoLevel) and name != "input_order")
    }
    source = weight.source and weight.source._replace(rows=weight.source.rows[rows])
    taken = replace(weight, **by_row, source=source)
    if isinstance(weight, Dense) and isinstance(taken, Dense):
        return taken.cut_from(weight, rows)
    return taken


def is_group_size(size: int, columns: int) -> bool:
    """Whether the kernels take groups of this size."""
    return size in (16, 32, 64, columns) or (size > 0 and size % 128 == 0)


def pack_nibbles(codes: Array) -> Array:
    """Pack `[..., n]` values below 16 into `[..., n / 2]` bytes, the even value low."""
    pairs = np.ascontiguousarray(codes, np.uint8).view(np.uint16)
    packed: Array = (pairs | pairs >> 4).astype(np.uint8)
    return packed


def unpack_nibbles(packed: Array) -> Array:
    pairs = np.stack([packed & 15, packed >> 4], axis=-1)
    return pairs.reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def load_time_group(scheme: str, columns: int) -> int:
    """The group size that `--quantization` uses for a matrix of this width."""
    # A CPU rounds activations by these groups too. An outlier would spoil much of a narrow row.
    return 64 if scheme == "int4" or columns % 128 or columns < 512 else 128

"""Cuts one rank's shard out of a weight, without rounding it again."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from whimbrel.core.errors import SettingsError
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import (
    MXFP4_GROUP,
    NVFP4_GROUP,
    SUPER_GROUP,
    BlockFp8,
    Dense,
    GroupedInt,
    Lattice,
    Mxfp4,
    Nvfp4,
    TwoLevel,
    Weight,
)


class Share(NamedTuple):
    """The rows and columns of a matrix that one rank holds. Both slices have a start and a stop."""

    rows: slice
    columns: slice

    def is_aligned(self, rows: int, columns: int) -> bool:
        """Whether the slices start and stop at multiples of `rows` and `columns`."""
        return not any(
            (span.start % unit, span.stop % unit) != (0, 0)
            for span, unit in zip(self, (rows, columns), strict=True)
        )


def narrow(span: slice, unit: int) -> slice:
    """Convert a slice of values to the slice of groups, of `unit` values each, that covers it."""
    return slice(span.start // unit, -(-span.stop // unit))


def take_columns(weight: Weight, span: slice) -> tuple[Weight, slice | Array]:
    """Return the shard of a weight with the columns `span`, and the inputs that it multiplies.

    Only the shard that starts at column 0 keeps the bias, since the shards' outputs are summed.
    """
    if span.stop - span.start == weight.shape[1]:
        return weight, span
    weight = replace(weight, bias=None if span.start else weight.bias)
    match weight:
        case Dense():
            shard = replace(weight, values=weight.values[:, span])
            return shard.cut_from(weight, np.s_[:, span]), span
        case Mxfp4():
            if span.start % MXFP4_GROUP or span.stop % MXFP4_GROUP:
                raise _uncuttable(span)
            exponents = weight.exponents[:, narrow(span, MXFP4_GROUP)]
            return Mxfp4(weight.codes[:, narrow(span, 2)], exponents, weight.bias), span
        case Nvfp4():
            if span.start % NVFP4_GROUP or span.stop % NVFP4_GROUP:
                raise _uncuttable(span)
            scales = weight.scales[:, narrow(span, NVFP4_GROUP)]
            return replace(weight, codes=weight.codes[:, narrow(span, 2)], scales=scales), span
        case BlockFp8():
            size, groups = _regroup(weight.group_size, span)
            parts = weight.values[:, span], size, weight.scales[:, groups]
            return BlockFp8(*parts, weight.bias), span
        case GroupedInt():
            order = weight.input_order
            return _take_integers(weight, span), span if order is None else order[span]
        case Lattice():
            return _take_lattice(weight, span), span


def _take_lattice(weight: Lattice, span: slice) -> Lattice | GroupedInt:
    if span.start % SUPER_GROUP or span.stop % SUPER_GROUP:
        return _take_integers(weight.as_integers(), span)
    inner = weight.scales.inner[:, narrow(span, weight.group_size)]
    return replace(
        weight,
        indices=weight.indices[:, narrow(span, weight.grid.runs.shape[1])],
        signs=None if weight.signs is None else weight.signs[:, narrow(span, 8 * weight.sign_span)],
        scales=TwoLevel(inner, weight.scales.outer[:, narrow(span, SUPER_GROUP)]),
    )


def _take_integers(weight: GroupedInt, span: slice) -> GroupedInt:
    size, groups = _regroup(weight.group_size, span)
    if weight.bits <= 4 and (span.start % 2 or span.stop % 2):
        raise _uncuttable(span)

    def cut(part: Any) -> Any:
        if not isinstance(part, TwoLevel):
            return part[:, groups] if isinstance(part, np.ndarray) else part
        if span.start % SUPER_GROUP or span.stop % SUPER_GROUP:
            return part.expand()[:, groups]
        return TwoLevel(part.inner[:, groups], part.outer[:, narrow(span, SUPER_GROUP)])

    codes = weight.codes[:, narrow(span, 2) if weight.bits <= 4 else span]
    factors = cut(weight.scales), cut(weight.zeros), cut(weight.offsets)
    return GroupedInt(codes, weight.bits, size, *factors, bias=weight.bias, levels=weight.levels)


def _regroup(group: int, span: slice) -> tuple[int, Array]:
    """Return a group size that `span` is aligned to, and the stored group of each new group."""
    sizes = [size for size in (group, 128, 64, 32, 16) if group % size == span.start % size == 0]
    if span.start // group == (span.stop - 1) // group:
        sizes = [span.stop - span.start]
    if not sizes:
        raise _uncuttable(span)
    return sizes[0], np.arange(span.start, span.stop, sizes[0]) // group


def _uncuttable(span: slice) -> SettingsError:
    return SettingsError(
        f"quantised weights cannot be cut at columns {span.start} and {span.stop}: lower tp"
    )

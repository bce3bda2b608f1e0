"""Unpacks GGUF's vector-quantised block types without loss. Their grids come from `gguf`.

Each function here takes uint8 `[blocks, bytes]`, and returns the fields of a `Lattice`: `indices`,
maybe `signs`, and the two levels of its scales.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from whimbrel.checkpoint.gguf.blocks import Parts, cut, planes
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Grid, pack_nibbles

_SIGNS = np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)  # seven signs → those and their parity
_THREES = 3 ** np.arange(8, dtype=np.uint16)


class LatticeLayout(NamedTuple):
    """How a block type is unpacked, and the format of the weight that it becomes."""

    split: Callable[[Array], Parts]
    grid: Callable[[], Grid]
    group_size: int


def _grid(values: Array, signed: Callable[[Array], Array] = np.negative) -> Grid:
    """Number the distinct integers of `values`. `signed` gives what a sign turns them into."""
    distinct = np.unique(values)
    levels = np.pad(distinct, (0, 8 - len(distinct))).astype(int)
    codes = np.searchsorted(distinct, values).astype(np.uint8)
    return Grid(codes, (*levels.tolist(), *signed(levels).tolist()))


def _entries(kind: Any) -> Array:
    kind.init_grid()
    entries: Array = kind.grid.reshape(kind.grid_shape)
    return entries


@cache
def _magnitudes(kind: Any) -> Grid:
    return _grid(_entries(kind))


@cache
def _shifted() -> Grid:
    """IQ1's entries in eighths: plus an eighth, or with a sign, minus one."""
    return _grid(_entries(quants.IQ1_S) * 8 + 1, lambda levels: levels - 2)


@cache
def _ternary() -> Grid:
    """Every run of eight from −1, 0 and 1: its index, in base three."""
    return _grid(np.arange(3**8)[:, None] // _THREES % 3 - 1)


def _fields(words: Array, bits: int, count: int) -> Array:
    """The lowest `count` fields of each word, side by side."""
    fields = [words >> bits * index & (1 << bits) - 1 for index in range(count)]
    return np.stack(fields, axis=-1).reshape(len(words), -1)


def _scales(half: Array, inner: Array, divisor: int) -> Parts:
    """The scales `half · (2 · inner + 1) / divisor`."""
    outer = half.view(np.float16).astype(np.float32) / divisor
    return {"scales": outer, "inner_scales": (2 * inner + 1).astype(np.int8)}


def _indices(low: Array, high: Array | int = 0) -> Parts:
    return {"indices": low.astype(np.uint16) | np.asarray(high, np.uint16) << 8}


def _signs_and_scales(half: Array, words: Array, divisor: int) -> Parts:
    return {"signs": _SIGNS.take(_fields(words, 7, 4))} | _scales(half, words >> 28, divisor)


def _run_signs(bits: Array) -> Parts:
    return {"signs": np.packbits(bits, axis=1, bitorder="little")}


def _iq2_xxs(blocks: Array) -> Parts:
    half, rest = cut(blocks, 2, 64)
    words = rest.view(np.uint32)
    low = np.ascontiguousarray(words[:, 0::2]).view(np.uint8)
    return _indices(low) | _signs_and_scales(half, words[:, 1::2], 8)


def _iq2_xs(blocks: Array) -> Parts:
    half, pairs, inner = cut(blocks, 2, 64, 8)
    words = pairs.view(np.uint16)
    parts = {"indices": words & 511, "signs": _SIGNS.take(words >> 9)}
    return parts | _scales(half, planes(inner, 4, 1), 8)


def _iq2_s(blocks: Array) -> Parts:
    half, low, signs, high, inner = cut(blocks, 2, 32, 32, 8, 8)
    parts = _indices(low, planes(high, 2, 1)) | {"signs": signs}
    return parts | _scales(half, planes(inner, 4, 1), 8)


def _iq3_xxs(blocks: Array) -> Parts:
    half, low, words = cut(blocks, 2, 64, 32)
    return _indices(low) | _signs_and_scales(half, words.view(np.uint32), 4)


def _iq3_s(blocks: Array) -> Parts:
    half, low, high, signs, inner = cut(blocks, 2, 64, 8, 32, 4)
    parts = _indices(low, planes(high, 1, 1)) | {"signs": signs}
    return parts | _scales(half, planes(inner, 4, 1), 1)


def _iq1_s(blocks: Array) -> Parts:
    half, low, pairs = cut(blocks, 2, 32, 16)
    words = pairs.view(np.uint16)
    parts = _indices(low, _fields(words, 3, 4)) | _run_signs((words >> 15).repeat(4, axis=1))
    return parts | _scales(half, words >> 12 & 7, 8)


def _iq1_m(blocks: Array) -> Parts:
    low, high, pairs = cut(blocks, 32, 16, 8)
    words = pairs.view(np.uint16)
    half = pack_nibbles(words >> 12)  # the float16 is spread over the words' top bits
    nibbles = planes(high, 4, 1)
    return (
        _indices(low, nibbles & 7)
        | _run_signs(nibbles >> 3)
        | _scales(half, _fields(words, 3, 4), 8)
    )


def _tq1_0(blocks: Array) -> Parts:
    *fields, half = cut(blocks, 32, 16, 4, 2)
    digits = [  # a byte is a fraction in base three, and a product shifts its digits out
        (field * np.uint8(3**place)).astype(np.uint16) * 3 >> 8
        for field, count in zip(fields, (5, 5, 4), strict=True)
        for place in range(count)
    ]
    indices = np.concatenate(digits, axis=1).reshape(len(blocks), -1, 8) @ _THREES
    return {"indices": indices} | _scales(half, np.zeros((len(blocks), 8), np.uint8), 1)


LATTICES = {
    Type.IQ1_S: LatticeLayout(_iq1_s, _shifted, 32),
    Type.IQ1_M: LatticeLayout(_iq1_m, _shifted, 16),
    Type.IQ2_XXS: LatticeLayout(_iq2_xxs, partial(_magnitudes, quants.IQ2_XXS), 32),
    Type.IQ2_XS: LatticeLayout(_iq2_xs, partial(_magnitudes, quants.IQ2_XS), 16),
    Type.IQ2_S: LatticeLayout(_iq2_s, partial(_magnitudes, quants.IQ2_S), 16),
    Type.IQ3_XXS: LatticeLayout(_iq3_xxs, partial(_magnitudes, quants.IQ3_XXS), 32),
    Type.IQ3_S: LatticeLayout(_iq3_s, partial(_magnitudes, quants.IQ3_S), 32),
    Type.TQ1_0: LatticeLayout(_tq1_0, _ternary, 32),
}

"""Turns a lattice into the 32-bit lanes that `csrc/ops/linear/weights.h` describes."""

import numpy as np

from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Grid, Lattice, pack_nibbles

_PLACES = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)  # of eight inputs' codes in a lane


def _lanes(runs: Array) -> Array:
    """`[n, 4 or 8]` codes → `[n]` lanes."""
    lanes: Array = (runs << _PLACES[: runs.shape[1]]).sum(axis=1, dtype=np.uint32)
    return lanes


_SIGN_LANES = _lanes(np.arange(256)[:, None] >> np.arange(8) & 1) << 3


def grid_words(grid: Grid) -> Array:
    """A lane for each entry, and zeros up to a power of two."""
    return np.pad(_lanes(grid.runs), (0, 2**grid.index_bits - len(grid.runs)))


def lattice_words(weight: Lattice) -> Array:
    """All the lanes of each row: uint32 `[rows, words]`."""
    scales = weight.scales
    parts = [
        np.ascontiguousarray(scales.outer, np.float32).view(np.uint32),
        pack_nibbles(scales.inner // 2).view(np.uint32),
    ]
    if weight.signs is not None:
        signs = [_SIGN_LANES.take(weight.signs[:, line::4]) >> line for line in range(4)]
        parts.append(np.bitwise_or.reduce(signs))
    parts.append(_join_fields(weight.indices, weight.grid.index_bits))
    by_super_group = [part.reshape(*scales.outer.shape, -1) for part in parts]
    return np.concatenate(by_super_group, axis=2).reshape(weight.shape[0], -1)


def _join_fields(values: Array, bits: int) -> Array:
    """Pack each 32 values of `bits` bits into `bits` words, lowest bits first."""
    fields = np.ascontiguousarray(values.reshape(-1, 32).T)
    words = np.zeros((bits, fields.shape[1]), np.uint32)
    for index, field in enumerate(fields):
        word, shift = divmod(index * bits, 32)
        words[word] |= field.astype(np.uint32) << shift
        if shift + bits > 32:
            words[word + 1] |= field >> (32 - shift)
    return words.T

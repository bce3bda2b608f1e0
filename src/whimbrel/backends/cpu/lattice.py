"""Turns a lattice into the 32-bit lanes that `csrc/ops/linear/weights.h` describes."""

import numpy as np

from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Grid, Lattice, pack_nibbles

# The bit at which each input's code starts: in a grid's entry of each length, and in a lane.
_ENTRY_PLACES = {4: [0, 8, 4, 12], 8: [0, 8, 2, 10, 4, 12, 6, 14]}
_LANE_PLACES = np.array([0, 8, 16, 24, 4, 12, 20, 28])
_SIGN_LANES = ((np.arange(256)[:, None] >> np.arange(8) & 1) @ (8 << _LANE_PLACES)).astype(
    np.uint32
)


def grid_entries(grid: Grid) -> Array:
    """Each entry as a uint16, and zeros up to a power of two."""
    entries = grid.runs @ (1 << np.array(_ENTRY_PLACES[grid.runs.shape[1]]))
    return np.pad(entries, (0, 2**grid.index_bits - len(entries))).astype(np.uint16)


def lattice_words(weight: Lattice) -> Array:
    """All the lanes of each row: uint32 `[rows, words]`."""
    scales = weight.scales
    parts = [
        np.ascontiguousarray(scales.outer, np.float32).view(np.uint32),
        pack_nibbles(scales.inner // 2).view(np.uint32),
    ]
    if weight.signs is not None:
        parts.append(_sign_lanes(weight.signs, weight.sign_span))
    parts.append(_join_fields(weight.indices, weight.grid.index_bits))
    by_super_group = [part.reshape(*scales.outer.shape, -1) for part in parts]
    return np.concatenate(by_super_group, axis=2).reshape(weight.shape[0], -1)


def _sign_lanes(signs: Array, span: int) -> Array:
    if span == 8:
        return np.ascontiguousarray(signs).view(np.uint32)
    lines = [_SIGN_LANES.take(signs[:, line::4]) >> line for line in range(4)]
    lanes: Array = np.bitwise_or.reduce(lines)
    return lanes


def _join_fields(indices: Array, bits: int) -> Array:
    """Pack each 32 indices into `bits` lanes: the even in their low halves, the odd in the high."""
    pairs = np.ascontiguousarray(indices).view(np.uint32).reshape(-1, 16)
    fields = np.ascontiguousarray(pairs.T).view(np.uint16)
    halves = np.zeros((bits, fields.shape[1]), np.uint16)
    for index, field in enumerate(fields):
        half, shift = divmod(index * bits, 16)
        halves[half] |= field << shift
        if shift + bits > 16:
            halves[half + 1] |= field >> (16 - shift)
    return halves.view(np.uint32).T

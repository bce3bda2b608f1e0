"""Reorders 4- and 8-bit fields that are packed in 32-bit words.

Working on whole words, in tiles that stay in the cache, is many times faster than unpacking, and
needs no memory beyond the result.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import unpack_nibbles

_TILE_WORDS = 1 << 16


def tiles(rows: int, columns: int, height: int) -> Iterator[tuple[slice, slice]]:
    width = _TILE_WORDS // height
    for top, left in product(range(0, rows, height), range(0, columns, width)):
        yield slice(top, top + height), slice(left, left + width)


def transpose(matrix: Array) -> Array:
    """A contiguous copy of `matrix.T`."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for rows, columns in tiles(len(matrix), matrix.shape[1], height=64):
        result[columns, rows] = matrix[rows, columns].T
    return result


def as_codes(words: Array, bits: int, columns: int) -> Array:
    """Convert `[rows, words]`, the lowest field first, to the `codes` of a `GroupedInt`."""
    return np.ascontiguousarray(words.view(np.uint8)[:, : columns * bits // 8])


def unpack(words: Array, bits: int) -> Array:
    """Unpack `[rows, words]` to uint8 `[rows, fields]`, the lowest field first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return unpack_nibbles(packed) if bits == 4 else packed


def widen(words: Array, bits: int) -> Array:
    """Widen the fields of uint32 `[rows, words]`, a stream of 2 or 3 bits each, to 4 bits."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    octets = np.pad(stream, ((0, 0), (0, -stream.shape[1] % bits))).reshape(len(words), -1, bits)
    narrow = np.zeros(octets.shape[:2], np.uint32)  # eight fields each
    for byte in range(bits):
        narrow |= octets[..., byte].astype(np.uint32) << 8 * byte
    wide = np.zeros_like(narrow)
    for field in range(8):
        wide |= (narrow >> bits * field & (1 << bits) - 1) << 4 * field
    return wide


def take_fields(words: Array, bits: int, order: Array) -> Array:
    """Reorder the fields of uint32 `[words, n]`, packed along the first axis."""
    per_word = 32 // bits
    padded = np.pad(order, (0, -len(order) % per_word)).reshape(-1, per_word)
    sources, places = np.divmod(padded, per_word)
    shifts = (places * bits).astype(np.uint32)
    result = np.zeros((len(padded), words.shape[1]), np.uint32)
    for rows, columns in tiles(*result.shape, height=16):
        for field in range(per_word):
            taken = words[sources[rows, field], columns]
            taken >>= shifts[rows, field, None]
            taken &= (1 << bits) - 1
            taken <<= field * bits
            result[rows, columns] |= taken
    return result


def transpose_nibbles(words: Array) -> None:
    """In uint32 `[8, ...]`, swap nibble `j` of `words[i]` with nibble `i` of `words[j]`."""
    for span, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        pairs = words.reshape(4 // span, 2, -1, copy=False)
        first, second = pairs[:, 0], pairs[:, 1]
        difference = first >> 4 * span
        difference ^= second
        difference &= mask
        second ^= difference
        difference <<= 4 * span
        first ^= difference

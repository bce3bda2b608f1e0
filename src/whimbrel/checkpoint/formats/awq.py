"""AWQ in its `gemm` layout, for K inputs, N outputs and G groups.

`qweight` is int32 `[K, N / 8]`, `qzeros` int32 `[G, N / 8]` and `scales` `[G, N]`.
"""

import numpy as np

from whimbrel.checkpoint.formats import words
from whimbrel.checkpoint.formats.stored import WORDS, Format, StoredModule, require
from whimbrel.checkpoint.sharding import narrow
from whimbrel.ops.tensor import FLOAT_TYPES, Array
from whimbrel.ops.weights import GroupedInt, is_group_size, pack_nibbles

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_OUTPUT_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]


class Awq(Format, frozen=True, kw_only=True):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str = "gemm"  # transformers' newer name for `version`
    backend: str = "autoawq"

    def __post_init__(self) -> None:
        require("bits", self.bits, 4)
        require("zero_point", self.zero_point, True)
        require("version", (self.version or self.format).lower(), "gemm")
        if self.backend.lower() == "llm-awq":
            raise ValueError("backend 'llm-awq' has another layout, which is not supported")

    def read(self, module: StoredModule) -> GroupedInt | None:
        if not any(map(module.has, ("qweight", "qzeros", "scales"))):
            return None
        rows, columns = module.shape
        if rows % 8 or columns % 2:
            raise module.error("qweight", f"cannot hold {rows} outputs by {columns} inputs")
        size = module.group_size("qweight", self.group_size)
        outputs, inputs = module.share_on(8, size)
        own, packed, groups = narrow(inputs, size), narrow(outputs, 8), columns // size
        return from_awq(
            module.read("qweight", (columns, rows // 8), WORDS)[inputs, packed],
            module.read("qzeros", (groups, rows // 8), WORDS)[own, packed],
            module.scales("scales", (groups, rows))[own, outputs],
        )


def from_awq(qweight: Array, qzeros: Array, scales: Array) -> GroupedInt:
    """Convert AWQ's three arrays to a weight. Raises `TypeError` or `ValueError` on a mismatch."""
    _check(qweight, qzeros, scales)
    zeros = words.unpack(qzeros, 4).reshape(len(qzeros), -1, 8)[..., _NIBBLE_OF_OUTPUT]
    return GroupedInt(
        codes=_codes(qweight.view(np.uint32)),
        bits=4,
        group_size=len(qweight) // len(scales),
        scales=words.transpose(scales),
        zeros=words.transpose(zeros.reshape(scales.shape)),
    )


def to_awq(codes: Array, zeros: Array, scales: Array) -> dict[str, Array]:
    """Pack uint8 `codes` `[N, K]`, and `zeros` and `scales` `[N, G]`, as AWQ's three tensors."""

    def pack(values: Array) -> Array:
        octets = values.reshape(-1, 8, values.shape[1])[:, _OUTPUT_OF_NIBBLE]
        packed = pack_nibbles(words.transpose(octets.reshape(values.shape)))
        return packed.view(np.int32)

    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": words.transpose(scales)}


def _codes(qweight: Array) -> Array:
    """Repack `qweight` as codes `[N, K / 2]`, by transposing each 8 × 8 square of nibbles."""
    columns, width = qweight.shape
    if columns % 8:
        qweight = np.pad(qweight, ((0, -columns % 8), (0, 0)))
    squares = qweight.reshape(-1, 8, width)
    result = np.empty((width, 8, len(squares)), np.uint32)
    for inputs, outputs in words.tiles(len(squares), 8 * width, height=64):
        outputs = slice(outputs.start // 8, outputs.stop // 8)
        tile = squares[inputs, :, outputs].transpose(1, 0, 2).copy()
        words.transpose_nibbles(tile)
        for output, nibble in enumerate(_NIBBLE_OF_OUTPUT):
            result[outputs, output, inputs] = tile[nibble].T
    return words.as_codes(result.reshape(8 * width, -1), 4, columns)


def _check(qweight: Array, qzeros: Array, scales: Array) -> None:
    for name, array in (("qweight", qweight), ("qzeros", qzeros), ("scales", scales)):
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{name} must be an array, not {type(array).__name__}")
        if array.dtype not in (FLOAT_TYPES if name == "scales" else WORDS):
            needed = "floats" if name == "scales" else "int32"
            raise TypeError(f"{name} must hold {needed}, not {array.dtype}")
        if array.ndim != 2 or not array.size:
            raise ValueError(f"{name} must be a matrix, but has shape {list(array.shape)}")
    (columns, width), groups = qweight.shape, len(scales)
    for name, array, needed_width in (("scales", scales, 8 * width), ("qzeros", qzeros, width)):
        if array.shape != (groups, needed_width):
            raise ValueError(f"{name} has shape {list(array.shape)}, not {[groups, needed_width]}")
    if columns % 2 or columns % groups or not is_group_size(columns // groups, columns):
        raise ValueError(
            f"qweight's {columns} inputs must be even in number, and make one group or "
            f"{groups} groups of 16, 32, 64 or a multiple of 128"
        )
    if not np.isfinite(scales).all():
        raise ValueError("scales holds a value that is not finite")

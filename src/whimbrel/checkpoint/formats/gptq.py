"""GPTQ with b bits, for K inputs, N outputs and G groups.

`qweight` is int32 `[K·b / 32, N]`, `qzeros` int32 `[G, N·b / 32]`, `scales` `[G, N]`, and `g_idx`
`[K]` gives each input's group. Fields of 2 and 3 bits are widened to 4.
"""

from typing import Any

import msgspec
import numpy as np

from whimbrel.checkpoint.formats import words
from whimbrel.checkpoint.formats.stored import WORDS, Format, StoredModule, require
from whimbrel.checkpoint.sharding import narrow
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import GroupedInt


class Override(msgspec.Struct, frozen=True):
    bits: int | None = None
    group_size: int | None = None


class Gptq(Format, frozen=True, kw_only=True):
    bits: int = 4
    group_size: int = -1
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"  # the newer name of `checkpoint_format`
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, Override | bool | None] = msgspec.field(default_factory=dict)
    rotation: Any = None
    adapter: Any = None

    def __post_init__(self) -> None:
        for bits, _ in self._schemes():
            require("bits", bits, 2, 3, 4, 8)
        require("checkpoint_format", self._layout(), "gptq", "gptq_v2")
        require("is_marlin_format", self.is_marlin_format, False)
        require("pack_dtype", self.pack_dtype, "int32")
        require("rotation", self.rotation, None)
        require("adapter", self.adapter, None)

    @property
    def least_bits(self) -> int:
        return max(min(bits for bits, _ in self._schemes()), 4)

    def read(self, module: StoredModule) -> GroupedInt | None:
        if not any(map(module.has, ("qweight", "qzeros", "scales"))):
            return None
        rows, columns = module.shape
        bits, size = self._scheme_of(module)
        size = module.group_size("qweight", size)
        groups = columns // size
        if columns * bits % 8:
            raise module.error("qweight", f"has an odd number of inputs, {columns}")

        packed = module.read("qweight", (-(-columns * bits // 32), rows), WORDS).view(np.uint32)
        zeros = module.read("qzeros", (groups, -(-rows * bits // 32)), WORDS).view(np.uint32)
        if bits < 4:
            packed = words.transpose(words.widen(words.transpose(packed), bits))[: -(-columns // 8)]
            zeros = words.widen(zeros, bits)
            # A full field may be a zero point of 0 that borrowed, or one past the top.
            if self._layout() == "gptq" and (words.unpack(zeros, 4) == (1 << bits) - 1).any():
                raise module.error("qzeros", "holds an ambiguous zero point: export it as gptq_v2")
            bits = 4
        ordered = module.has("g_idx") or (self.desc_act and groups > 1)
        order = read_order(module, "g_idx", size) if ordered else None
        outputs, inputs = module.share_on(1, size if order is None and size % 8 == 0 else columns)
        packed, own = packed[narrow(inputs, 32 // bits), outputs], narrow(inputs, size)
        if order is not None:
            packed = words.take_fields(packed, bits, order)

        if self._layout() == "gptq":
            # Writers take 1 from all fields of a word at once, so a zero point of 0 borrows from
            # its neighbour. Adding to the whole word gives that back.
            zeros = zeros + np.uint32(0x11111111 if bits == 4 else 0x01010101)
        return GroupedInt(
            codes=words.as_codes(words.transpose(packed), bits, inputs.stop - inputs.start),
            bits=bits,
            group_size=size,
            scales=words.transpose(module.scales("scales", (groups, rows))[own, outputs]),
            zeros=words.transpose(words.unpack(zeros[own], bits)[:, outputs]),
            input_order=order,
        )

    def _layout(self) -> str:
        return (self.checkpoint_format or self.format).lower()

    def _schemes(self) -> list[tuple[int, int]]:
        """Return each pair of bits and group size in use, the default first."""
        overrides = [Override(), *(o for o in self.dynamic.values() if isinstance(o, Override))]
        return [(o.bits or self.bits, o.group_size or self.group_size) for o in overrides]

    def _scheme_of(self, module: StoredModule) -> tuple[int, int]:
        """Find a module's bits and group size from its shapes, not from `dynamic`'s patterns."""
        columns, schemes = module.columns, self._schemes()
        stored = module.shape_of("qweight")[:1] + module.shape_of("scales")[:1]
        for bits, size in schemes:
            if stored == (-(-columns * bits // 32), columns // size if size > 0 else 1):
                return bits, size
        return schemes[0]


def read_order(module: StoredModule, part: str, size: int) -> Array | None:
    """Return the input order that makes each group contiguous, or `None` if they already are."""
    groups = module.columns // size
    indices = module.read(part, (module.columns,), (np.int32, np.int64))
    if indices.min() < 0 or indices.max() >= groups:
        raise module.error(part, f"names a group outside 0 to {groups - 1}")
    if (np.bincount(indices, minlength=groups) != size).any():
        raise module.error(part, f"does not put {size} inputs in every group")
    if (np.diff(indices) >= 0).all():
        return None
    return np.argsort(indices, kind="stable").astype(np.int32)

"""compressed-tensors, as llm-compressor writes it: packed integers, int8, FP8, MXFP4 and NVFP4.

Packed fields and zero points hold the signed value plus half the range. Settings for activations
and caches are not read: the weights are right without them.
"""

from typing import Any

import msgspec
import numpy as np

from whimbrel.checkpoint.formats import words
from whimbrel.checkpoint.formats.fp8 import read_fp8, read_row_scales
from whimbrel.checkpoint.formats.gptq import read_order
from whimbrel.checkpoint.formats.mxfp4 import read_mxfp4
from whimbrel.checkpoint.formats.nvfp4 import DIVISOR, read_nvfp4
from whimbrel.checkpoint.formats.stored import WORDS, Format, StoredModule, require
from whimbrel.ops.tensor import FLOAT8, Array
from whimbrel.ops.weights import MXFP4_GROUP, NVFP4_GROUP, GroupedInt, Weight

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)


class Scheme(msgspec.Struct, frozen=True):
    type: str = "int"
    num_bits: int = 8
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    symmetric: bool = True
    actorder: str | bool | None = None

    def __post_init__(self) -> None:
        require("type", self.type, "int", "float")
        require("num_bits", self.num_bits, 4, 8)
        blocks = ["block", "tensor_group"] if self.type == "float" else []
        require("strategy", self.strategy or "tensor", "tensor", "channel", "group", *blocks)
        if self.type == "float":
            require("symmetric", self.symmetric, True)
            if self.num_bits == 4:
                require("group_size", self.group_size, MXFP4_GROUP, NVFP4_GROUP)

    @property
    def size(self) -> int:
        """The inputs in a group, or -1 for all."""
        return (self.group_size or -1) if self.strategy in ("group", "tensor_group", None) else -1

    @property
    def block(self) -> tuple[int, int] | None:
        return self.block_structure or ((1, self.size) if self.size > 0 else None)

    def fit(self, module: StoredModule, part: str) -> tuple[bool, ...]:
        """Score how well the module's tensors match this scheme, as checks in order of priority."""
        dtype, width = module.dtype_of(part), module.shape_of(part)[-1:]
        is_float = dtype in (FLOAT8, np.uint8)
        needed = -(-module.columns * self.num_bits // (8 * dtype.itemsize))
        groups = -(-module.columns // max(self.block[1], 1)) if self.block else 1
        return (
            is_float == (self.type == "float"),
            width == (needed,),
            (module.shape_of("weight_scale")[1:] or (1,)) == (groups,),
            module.has("weight_zero_point") != self.symmetric,
            module.has("weight_g_idx") == self.is_ordered,
        )

    @property
    def is_ordered(self) -> bool:
        return self.actorder in (True, "group", "dynamic")


class Group(msgspec.Struct, frozen=True):
    weights: Scheme | None = None
    format: str | None = None


class CompressedTensors(Format, frozen=True, kw_only=True):
    format: str
    config_groups: dict[str, Group]
    sparsity_config: dict[str, Any] = msgspec.field(default_factory=dict)
    transform_config: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        for format in (self.format, *(group.format for group in self.config_groups.values())):
            require("format", format or self.format, *_FORMATS, "dense")
        require("sparsity_config.format", self.sparsity_config.get("format", "dense"), "dense")
        if self.transform_config:
            raise ValueError("transform_config (rotated weights) is not supported")

    @property
    def least_bits(self) -> int:
        return min((scheme.num_bits for scheme in self._schemes()), default=16)

    def _schemes(self) -> list[Scheme]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    def read(self, module: StoredModule) -> Weight | None:
        packed = module.has("weight_packed") or module.has("weight_shape")
        part = "weight_packed" if packed else "weight"
        schemes = self._schemes()
        if not schemes or (not packed and module.dtype_of(part).itemsize > 1):
            if self.format == "dense":  # calibrated, but saved with its weights not yet rounded
                module.skip("weight_scale", "weight_zero_point", "weight_g_idx")
            return None
        # Targets name classes and patterns of the writer's model; the tensors are surer.
        scheme = max(schemes, key=lambda scheme: scheme.fit(module, part))
        if scheme.symmetric and module.has("weight_zero_point"):  # as older releases wrote
            _check_zero(module, "weight_zero_point")
        if scheme.type == "int":
            return _read_integers(module, scheme, packed)
        if scheme.num_bits == 4:
            module.skip("weight_shape")  # the codes' own shape is checked
            if scheme.group_size == NVFP4_GROUP:
                return read_nvfp4(module, part, DIVISOR)
            return read_mxfp4(module, part, "weight_scale")
        return read_fp8(module, scheme.block)


def _check_zero(module: StoredModule, part: str) -> None:
    values = module.read(part, module.shape_of(part), [module.dtype_of(part)])
    if values.dtype in WORDS:  # packed fields, each of which holds half its range
        is_zero = bool(np.isin(values.view(np.uint32), (0x88888888, 0x80808080, 0)).all())
    else:
        is_zero = not values.astype(np.float32).any()
    if not is_zero:
        raise module.error(part, "is not zero, though the config says symmetric")


def _read_integers(module: StoredModule, scheme: Scheme, packed: bool) -> GroupedInt:
    rows, columns = module.shape
    bits = scheme.num_bits if packed else 8
    size = module.group_size("weight_scale", scheme.size)
    ordered = scheme.is_ordered or module.has("weight_g_idx")
    order = read_order(module, "weight_g_idx", size) if ordered else None
    if packed:
        codes = _read_packed(module, bits, order)
    else:
        codes = module.read("weight", module.shape, [np.int8]).view(np.uint8) ^ 128
        codes = codes if order is None else codes.take(order, axis=1)
    if size == columns:
        scales = read_row_scales(module, "weight_scale")
    else:
        scales = module.scales("weight_scale", (rows, columns // size))
    zeros = 1 << bits - 1 if scheme.symmetric else _read_zeros(module, bits, columns // size)
    return GroupedInt(codes, bits, size, scales, zeros, input_order=order)


def _read_packed(module: StoredModule, bits: int, order: Array | None) -> Array:
    rows, columns = module.shape
    if columns * bits % 8:
        raise module.error("weight_packed", f"has an odd number of inputs, {columns}")
    if module.has("weight_shape"):
        shape = module.read("weight_shape", (2,), (np.int32, np.int64)).tolist()
        if shape != [rows, columns]:
            raise module.error(
                "weight_shape", f"is {shape}, but the config needs {[rows, columns]}"
            )
    packed = module.read("weight_packed", (rows, -(-columns * bits // 32)), WORDS).view(np.uint32)
    if order is not None:
        packed = words.transpose(words.take_fields(words.transpose(packed), bits, order))
    return words.as_codes(packed, bits, columns)


def _read_zeros(module: StoredModule, bits: int, groups: int) -> Array:
    rows, part = module.rows, "weight_zero_point"
    if module.dtype_of(part) != np.int8:
        packed = module.read(part, (-(-rows * bits // 32), groups), WORDS)
        return words.transpose(words.unpack(packed.T, bits)[:, :rows])
    shape = module.shape_of(part)
    signed = module.read(part, shape if shape in ((), (1,)) else (rows, groups), [np.int8])
    zeros = np.broadcast_to(signed, (rows, groups)).astype(np.int16) + (1 << bits - 1)
    if (zeros >> bits).any():
        raise module.error(part, f"holds a value that does not fit {bits} bits")
    return zeros.astype(np.uint8)

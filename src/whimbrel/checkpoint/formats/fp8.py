"""FP8 (e4m3) weights with one scale for a tile, an output or the whole tensor.

Activations are never rounded to FP8 by a stored scale, so `input_scale` is not read.
"""

import math
from dataclasses import replace

import numpy as np

from whimbrel.checkpoint.formats.mxfp4 import read_exponents, read_mxfp4
from whimbrel.checkpoint.formats.stored import Format, StoredModule, require
from whimbrel.ops.tensor import FLOAT8, Array
from whimbrel.ops.weights import BlockFp8, Weight, is_group_size

_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")  # all multiply, whatever they say


class Fp8(Format, frozen=True, kw_only=True):
    fmt: str = "e4m3"
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        require("fmt", self.fmt, "e4m3", "e4m3fn", "float8_e4m3fn")
        require("activation_scheme", self.activation_scheme, "dynamic", "static")

    @property
    def least_bits(self) -> int:
        return 8

    def read(self, module: StoredModule) -> Weight | None:
        dtype = module.dtype_of("weight")
        if dtype in (np.int8, np.uint8) and module.has("scale"):
            return read_mxfp4(module, "weight", "scale")  # FP4 experts beside FP8 attention
        return read_fp8(module, self.weight_block_size) if dtype == FLOAT8 else None


def read_fp8(module: StoredModule, block: tuple[int, int] | None) -> BlockFp8:
    """Read an FP8 weight. `block` is the outputs and inputs that share a scale, if by tile."""
    rows, columns = module.shape
    values = module.by_row("weight", module.shape, [FLOAT8])
    part = next(filter(module.has, _SCALE_NAMES), _SCALE_NAMES[0 if block else 1])
    if block is None:
        scales = read_row_scales(module, part)
        return BlockFp8(values, columns, scales.astype(np.float32))

    height, width = block
    if height < 1 or not is_group_size(width, columns):
        raise module.error(part, f"has blocks of {height} × {width}, which are not supported")
    if (shared := _read_fused_kv_scales(module, part, block)) is not None:
        return BlockFp8(values, width, shared)
    shape = -(-rows // height), -(-columns // width)
    if module.dtype_of(part) == np.uint8:
        scales = np.ldexp(np.float32(1), read_exponents(module, part, shape).astype(np.int32) - 127)
    else:
        spread = shape[0], 1, shape[1], 1  # as ModelOpt stores them
        stored = spread if module.shape_of(part) == spread else shape
        scales = module.scales(part, stored).reshape(shape).astype(np.float32)
    return BlockFp8(values, width, scales[np.arange(rows) // height])


def _read_fused_kv_scales(module: StoredModule, part: str, block: tuple[int, int]) -> Array | None:
    """Read the scales `[rows, groups]` of a `k_proj` or `v_proj` that share tiles, or else `None`.

    MiMo-V2-Flash was rounded in shards of fused keys and values. So tiles start anew in each
    shard, and the one that its keys leave part-filled, which is stored with them, goes on into
    its values. The numbers of scales tell how many shards there were.
    """
    parent, _, name = module.name.rpartition(".")
    both = [replace(module, name=f"{parent}.{each}") for each in ("k_proj", "v_proj")]
    if name not in ("k_proj", "v_proj") or not all(each.has(part) for each in both):
        return None
    (height, width), shapes = block, [each.shape_of(part) for each in both]
    keys, values = (math.prod(each.shape_of("weight")[:1]) for each in both)
    groups = -(-module.columns // width)
    if shapes[0] == (-(-keys // height), groups):
        return None
    for shards in range(2, math.gcd(keys, values) + 1):
        own_keys, own_rows = keys // shards, (keys + values) // shards
        key_tiles = -(-own_keys // height)
        tiles = key_tiles, -(-own_rows // height) - key_tiles
        if keys % shards == values % shards == 0 and shapes == [
            (shards * n, groups) for n in tiles
        ]:
            stored = map(StoredModule.scales, both, (part, part), shapes)
            scales = np.concatenate([each.reshape(shards, -1, groups) for each in stored], axis=1)
            rows = np.arange(own_keys) if name == "k_proj" else np.arange(own_keys, own_rows)
            return scales[:, rows // height].reshape(-1, groups).astype(np.float32)
    return None


def read_row_scales(module: StoredModule, part: str) -> Array:
    """Read scales `[rows, 1]`, which are stored for each output or once for all."""
    shape = module.shape_of(part)
    if module.expert and module.is_scalar(part):
        return np.full((module.rows, 1), module.scalar(part))
    if math.prod(shape) != 1 and shape != (module.rows,):
        shape = (module.rows, 1)
    return np.broadcast_to(module.scales(part, shape).reshape(-1, 1), (module.rows, 1)).copy()

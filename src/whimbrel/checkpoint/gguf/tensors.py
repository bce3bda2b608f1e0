"""Converts a GGUF tensor to a `Weight`, reading the file in pieces."""

from collections.abc import Callable
from dataclasses import replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.gguf.blocks import LAYOUTS, Parts
from whimbrel.checkpoint.gguf.header import TensorInfo
from whimbrel.checkpoint.gguf.lattices import LATTICES
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import BFLOAT16, FLOAT8, Array
from whimbrel.ops.weights import (
    Dense,
    GroupedInt,
    Lattice,
    Mxfp4,
    Nvfp4,
    TwoLevel,
    Weight,
    pack_nibbles,
)

FLOATS = {Type.F32: np.dtype(np.float32), Type.F16: np.dtype(np.float16), Type.BF16: BFLOAT16}

_PIECE = 1 << 18  # values converted at a time, so that the temporaries stay in the cache


def read_matrix(file: CheckpointFile, info: TensorInfo) -> Weight:
    """Read a tensor with two axes. Types that the kernels lack are dequantised."""
    if info.type in FLOATS:
        return Dense(file.map(info.start, FLOATS[info.type], info.shape))
    if lattice := LATTICES.get(info.type):
        parts = _convert(file, info, lattice.split)
        _check_finite(info, np.isfinite(parts["scales"]).all())
        scales = TwoLevel(parts["inner_scales"], parts["scales"])
        signs = parts.get("signs")
        return Lattice(parts["indices"], lattice.grid(), signs, lattice.group_size, scales)
    if (layout := LAYOUTS.get(info.type)) is None:
        return Dense(_convert(file, info, lambda blocks: _to_floats(blocks, info))["values"])

    def split(blocks: Array) -> Parts:
        parts = layout.split(blocks)
        return parts | {"codes": pack_nibbles(parts["codes"])} if layout.bits <= 4 else parts

    parts = _convert(file, info, split)
    if info.type == Type.MXFP4:
        _check_finite(info, parts["scales"].max() < 255)
        return Mxfp4(parts["codes"], parts["scales"])
    if info.type == Type.NVFP4:
        _check_finite(info, parts["scales"].max() < 255)
        unsigned = (parts["scales"] & 0x7F).view(FLOAT8)
        return Nvfp4(parts["codes"], unsigned, np.ones(info.shape[0], np.float32))

    def factors(name: str) -> Array | TwoLevel:
        _check_finite(info, np.isfinite(parts[name]).all())
        inner = parts.get(f"inner_{name}")
        return parts[name] if inner is None else TwoLevel(inner, parts[name])

    offsets = factors("offsets") if "offsets" in parts else None
    fields = layout.bits, layout.group_size, factors("scales"), layout.zero, offsets
    return GroupedInt(parts["codes"], *fields, levels=layout.levels)


def scaled(weight: Weight, factor: float) -> Weight:
    """Multiply a weight by `factor`. Integer weights keep their codes, and get float32 scales."""
    if isinstance(weight, Nvfp4):
        return replace(weight, row_scales=weight.row_scales * np.float32(factor))
    if isinstance(weight, Lattice):
        outer = weight.scales.outer * np.float32(factor)
        return replace(weight, scales=TwoLevel(weight.scales.inner, outer))
    if not isinstance(weight, GroupedInt):
        return Dense(weight.dequantize() * np.float32(factor))

    def times(part: Array | TwoLevel) -> Array:
        floats = part.expand() if isinstance(part, TwoLevel) else part.astype(np.float32)
        return floats * np.float32(factor)

    offsets = None if weight.offsets is None else times(weight.offsets)
    return replace(weight, scales=times(weight.scales), offsets=offsets)


def widened_form(kind: Type) -> str | None:
    """Describe what a GGUF type is widened to, or return `None` if it is not widened."""
    return None if kind in LAYOUTS or kind in LATTICES or kind in FLOATS else "floats"


def _convert(file: CheckpointFile, info: TensorInfo, split: Callable[[Array], Parts]) -> Parts:
    """Apply `split` to a tensor's blocks, piece by piece, and gather arrays `[rows, ...]`."""
    values, size = gguf.GGML_QUANT_SIZES[info.type]
    count, step = info.size // size, _PIECE // values
    whole: Parts = {}
    file.check_unchanged()
    for first in range(0, count, step):
        data = file.read(info.start + first * size, min(step, count - first) * size)
        for name, part in split(np.frombuffer(data, np.uint8).reshape(-1, size)).items():
            if name not in whole:
                whole[name] = np.empty((count, part.shape[1]), part.dtype)
            whole[name][first : first + step] = part
    return {name: part.reshape(info.shape[0], -1) for name, part in whole.items()}


def _to_floats(blocks: Array, info: TensorInfo) -> Parts:
    try:
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks, info.type)
    except NotImplementedError as error:
        message = f"tensor {info.name} has the unsupported type {info.type.name}"
        raise CheckpointError(message) from error
    _check_finite(info, np.isfinite(values).all())
    return {"values": values}


def _check_finite(info: TensorInfo, finite: object) -> None:
    if not finite:
        raise CheckpointError(f"tensor {info.name} holds a scale that is not finite")

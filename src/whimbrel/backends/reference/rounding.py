"""How `--quantization` rounds weights, and how integer GEMMs round activations."""

import numpy as np

from whimbrel.core.settings import Quantization
from whimbrel.ops.tensor import FLOAT8, FLOAT8_MAX, Array
from whimbrel.ops.weights import BlockFp8, Dense, GroupedInt, load_time_group, pack_nibbles

_HALF = np.finfo(np.float16)


def quantize(weight: Dense, scheme: Quantization) -> GroupedInt | BlockFp8:
    """Round a float weight to the nearest codes of `scheme`."""
    values = weight.dequantize()
    rows, columns = values.shape
    if scheme == "fp8":
        scales = np.maximum(np.abs(values).max(axis=1, keepdims=True), 1e-12) / FLOAT8_MAX
        return BlockFp8(to_float8(values * (1 / scales)), columns, scales, weight.bias)

    size = load_time_group(scheme, columns)
    groups = in_blocks(values, size)
    low, high = np.minimum(groups.min(axis=2), 0), np.maximum(groups.max(axis=2), 0)
    step = (high - low) / 15 if scheme == "int4" else np.maximum(high, -low) / 127
    scales = np.clip(step, _HALF.smallest_subnormal, _HALF.max).astype(np.float16)
    inverse = 1 / scales.astype(np.float32)
    steps = np.rint(groups * inverse[..., None])
    if scheme == "int8":
        codes = (np.clip(steps, -127, 127) + 128).reshape(rows, -1)[:, :columns].astype(np.uint8)
        return GroupedInt(codes, 8, size, scales, 128, bias=weight.bias)
    zeros = np.clip(np.rint(-low * inverse), 0, 15)
    codes = np.clip(steps + zeros[..., None], 0, 15).reshape(rows, -1)[:, :columns]
    packed = pack_nibbles(codes.astype(np.uint8))
    return GroupedInt(packed, 4, size, scales, zeros.astype(np.uint8), bias=weight.bias)


def to_float8(values: Array) -> Array:
    """Round to FP8. It saturates, where a bare cast would give NaN."""
    rounded: Array = np.clip(values, -FLOAT8_MAX, FLOAT8_MAX).astype(FLOAT8)
    return rounded


def round_activations(x: Array, block: int) -> Array:
    """Round `x` to int8 and back, with each block's largest magnitude as 127."""
    blocks = in_blocks(x, block)
    largest = np.maximum(np.abs(blocks).max(axis=2, keepdims=True), np.float32(1e-7))
    rounded: Array = np.rint(blocks * (127 / largest)).astype(np.float64) * (largest / 127)
    return rounded.reshape(len(x), blocks.shape[1] * blocks.shape[2])[:, : x.shape[1]]


def in_blocks(values: Array, size: int) -> Array:
    """Reshape `[rows, columns]` to `[rows, blocks, size]`, padding the last block with zeros."""
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % size)))
    return padded.reshape(len(values), padded.shape[1] // size, size)

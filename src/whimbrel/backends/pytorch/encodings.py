"""Converts FP8, MXFP4 and int4 to and from bytes, which every device can index and copy."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from whimbrel.backends.pytorch.arrays import to_device
from whimbrel.ops.tensor import FLOAT8, FLOAT8_MAX
from whimbrel.ops.weights import MXFP4_VALUES

HAS_FLOAT8 = ("cpu", "cuda")
"""The devices that are sure to convert FP8. Ascend's A2 and A3 and Apple's GPUs do not."""

EXPONENT_BIAS = 127
_FP8_LEAST_EXPONENT, _FP8_NAN = EXPONENT_BIAS - 6, 127
_FP4_BORDERS = ((MXFP4_VALUES[:7] + MXFP4_VALUES[1:8]) / 2).tolist()


def reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy `x`, and read the bytes of its last axis as `dtype`. A view would refuse a slice."""
    return x.clone(memory_format=torch.contiguous_format).view(dtype)


def to_fp8(x: Tensor) -> Tensor:
    """Round `x` to FP8, as bytes. It saturates, where a bare cast would give NaN."""
    x = x.clamp(-FLOAT8_MAX, FLOAT8_MAX)
    if x.device.type in HAS_FLOAT8:
        return x.to(torch.float8_e4m3fn).view(torch.uint8)
    bits = x.float().view(torch.int32)
    exponents = (bits >> 23 & 255).clamp(min=_FP8_LEAST_EXPONENT)
    eighths = (x.float().abs() * power_of_two(2 * EXPONENT_BIAS + 3 - exponents)).round()
    codes = 8 * (exponents - _FP8_LEAST_EXPONENT) + eighths.int()
    return (codes.masked_fill(x.isnan(), _FP8_NAN) + (bits >> 24 & 128)).to(torch.uint8)


def from_fp8(codes: Tensor) -> Tensor:
    if codes.device.type in HAS_FLOAT8:
        return codes.view(torch.float8_e4m3fn).float()
    return _fp8_values(codes.device)[codes.int()]


@cache
def _fp8_values(device: torch.device) -> Tensor:
    return to_device(np.arange(256, dtype=np.uint8).view(FLOAT8).astype(np.float32), device)


def to_fp4(x: Tensor) -> Tensor:
    """Round `x` to the codes of `MXFP4_VALUES`, a byte each. A tie goes to the even code."""
    codes, sizes = (x.float().view(torch.int32) < 0).to(torch.uint8) * 8, x.abs()
    for below, border in enumerate(_FP4_BORDERS):
        codes += sizes >= border if below % 2 else sizes > border
    return codes


def from_fp4(codes: Tensor) -> Tensor:
    """Compute `MXFP4_VALUES[codes]`, without a table on the device."""
    size = (codes & 7).float()
    values = torch.where(size < 4, size / 2, torch.where(size < 7, size - 2, size - 1))
    return torch.where(codes < 8, values, -values)


def power_of_two(biased_exponents: Tensor) -> Tensor:
    """Compute `2^(exponent − 127)` exactly, in float32. The smallest is subnormal."""
    return (biased_exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Pack `[..., n]` values below 16 into `[..., n / 2]` bytes, the even value low."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def per_column(factors: Tensor, group: int, columns: int) -> Tensor:
    """Repeat a factor for each group `[..., groups]` to float32 `[..., columns]`."""
    return repeated(factors.float(), group, factors.ndim - 1)[..., :columns]


def repeated(x: Tensor, count: int, dim: int) -> Tensor:
    """The same as `repeat_interleave`, whose result an NPU limits to 2²² elements."""
    sizes = *x.shape[: dim + 1], count, *x.shape[dim + 1 :]
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)

"""Converts FP8, MXFP4 and int4 to and from bytes, which every device can index and copy."""

import torch
from torch import Tensor

from whimbrel.ops.tensor import FLOAT8_MAX
from whimbrel.ops.weights import MXFP4_VALUES

EXPONENT_BIAS = 127
_FP4_BORDERS = ((MXFP4_VALUES[:7] + MXFP4_VALUES[1:8]) / 2).tolist()


def reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy `x`, and read the bytes of its last axis as `dtype`. A view would refuse a slice."""
    return x.clone(memory_format=torch.contiguous_format).view(dtype)


def to_fp8(x: Tensor) -> Tensor:
    """Round `x` to FP8, as bytes. It saturates, where a bare cast would give NaN."""
    return x.clamp(-FLOAT8_MAX, FLOAT8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def from_fp8(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def to_fp4(x: Tensor) -> Tensor:
    """Round `x` to the codes of `MXFP4_VALUES`, a byte each. A tie goes to the even code."""
    codes, sizes = x.signbit().to(torch.uint8) * 8, x.abs()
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
    return factors.float().repeat_interleave(group, dim=-1)[..., :columns]

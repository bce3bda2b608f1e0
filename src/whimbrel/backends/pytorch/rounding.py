"""Applies `--quantization` on the device, picking the same codes as the reference back end."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from whimbrel.backends.pytorch.encodings import to_fp8
from whimbrel.core.settings import Quantization
from whimbrel.ops.tensor import FLOAT8_MAX
from whimbrel.ops.weights import load_time_group

_HALF_RANGE = 2.0**-24, 65504.0


@dataclass(frozen=True)
class Codes:
    """Quantised rows on the device, a byte to a weight: `(code − zero) · scale + offset`."""

    format: Literal["int4", "table4", "int8", "fp8", "mxfp4", "nvfp4"]
    codes: Tensor  # [rows, columns], uint8
    group: int
    scales: Tensor  # [rows, groups], float32; MXFP4 and NVFP4 keep their bytes
    zeros: Tensor | int = 0
    offsets: Tensor | None = None


def quantize(values: Tensor, scheme: Quantization) -> Codes:
    values = values.float()
    rows, columns = values.shape
    if scheme == "fp8":
        scales = divide(values.abs().amax(1, keepdim=True).clamp(min=1e-12), FLOAT8_MAX)
        return Codes("fp8", to_fp8(values * (1 / scales)), columns, scales)

    size = load_time_group(scheme, columns)
    groups = pad(values, (0, -columns % size)).view(rows, -1, size)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    step = divide(high - low, 15) if scheme == "int4" else divide(high.maximum(-low), 127)
    scales = step.clamp(*_HALF_RANGE).half().float()
    inverse = 1 / scales
    steps = (groups * inverse[..., None]).round_()
    if scheme == "int8":
        codes = steps.clamp_(-127, 127).add_(128).to(torch.uint8)
        return Codes("int8", codes.view(rows, -1)[:, :columns], size, scales, 128)
    zeros = (-low * inverse).round().clamp(0, 15)
    codes = steps.add_(zeros[..., None]).clamp_(0, 15).to(torch.uint8)
    return Codes("int4", codes.view(rows, -1)[:, :columns], size, scales, zeros)


def divide(x: Tensor, divisor: float) -> Tensor:
    """Divide exactly. Given a plain number, PyTorch would multiply by its rounded inverse."""
    return x / torch.full_like(x, divisor)

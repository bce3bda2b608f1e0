"""Conversions between NumPy arrays and PyTorch tensors."""

import warnings

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from whimbrel.ops.tensor import Array


def torch_type(dtype: DTypeLike) -> torch.dtype:
    kind: torch.dtype = getattr(torch, np.dtype(dtype).name)
    return kind


def to_device(array: Array | Tensor, device: torch.device) -> Tensor:
    """Copy an array to a contiguous tensor. A mapped file is read straight to the device."""
    if isinstance(array, Tensor):
        return array.to(device, copy=True).contiguous()
    array = np.ascontiguousarray(array)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it may be read-only
        host = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return host.view(torch_type(array.dtype)).to(device, copy=True)


def as_array(host: Tensor) -> Array:
    if host.dtype == torch.bfloat16:
        return host.view(torch.int16).numpy().view("bfloat16")
    return host.numpy()

"""Conversions between NumPy arrays and PyTorch tensors."""

import warnings

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from whimbrel.ops.tensor import Array

_LEAST_STAGED, _MOST_STAGED = 2**20, 2**24  # bytes that go through pinned memory at a time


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
    host = host.view(torch_type(array.dtype))
    if device.type != "cuda" or host.nbytes < _LEAST_STAGED:
        return host.to(device, copy=True)
    # The driver fills its pinned memory with one thread, and PyTorch with all.
    out, step = torch.empty_like(host, device=device), _MOST_STAGED // host.itemsize
    stream = torch.cuda.current_stream(device)
    for target, source in zip(out.view(-1).split(step), host.view(-1).split(step), strict=True):
        staged = source.pin_memory()
        stream.synchronize()  # so that two pieces at most are pinned
        target.copy_(staged, non_blocking=True)
    stream.synchronize()
    return out


def as_array(host: Tensor) -> Array:
    if host.dtype == torch.bfloat16:
        return host.view(torch.int16).numpy().view("bfloat16")
    return host.numpy()

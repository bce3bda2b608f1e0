"""Frees the memory behind tensors, and gives it back to the same objects later."""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from whimbrel.backends.pytorch.pinned import pinned_bytes


def release(held: Any, *, keep: bool) -> Callable[[], None]:
    """Implement `Backend.release`. The memory comes back at other addresses."""
    tensors = [each for each in _tensors_in(held) if each.untyped_storage().nbytes()]
    sizes = [tensor.untyped_storage().nbytes() for tensor in tensors]
    copies = [_copy_to_host(tensor) if keep else None for tensor in tensors]
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)

    def restore() -> None:
        for tensor, size, copy in zip(tensors, sizes, copies, strict=True):
            tensor.untyped_storage().resize_(size)
            if copy is None:
                _all_bytes(tensor).zero_()
            else:
                _all_bytes(tensor).copy_(copy)

    return restore


def _copy_to_host(tensor: Tensor) -> Tensor:
    source = _all_bytes(tensor)
    if tensor.is_cuda:
        with torch.cuda.device(tensor.device):  # or pinning would set up the first GPU too
            return pinned_bytes(len(source)).copy_(source)
    return source.to("cpu", copy=True)


def _all_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _tensors_in(held: Any) -> Iterator[Tensor]:
    if isinstance(held, Tensor):
        yield held
    elif is_dataclass(held):
        # An input order stays, since it is part of the format, which an update does not write.
        yield from _tensors_in(vars(held) | {"input_order": None})
    elif isinstance(held, dict | list):
        for each in held.values() if isinstance(held, dict) else held:
            yield from _tensors_in(each)

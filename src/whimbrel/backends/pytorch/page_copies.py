"""Copies pages of caches between a PyTorch device and the host."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from whimbrel.ops.backend import Backend
from whimbrel.ops.tensor import Array


def page_bytes(cache: Tensor, pages: int) -> Tensor:
    return cache.view(pages, -1).view(torch.uint8)


def read_pages(
    ops: Backend, caches: Sequence[Tensor], pages: Sequence[int]
) -> list[Callable[[], Array]]:
    """Implement `Backend.read_pages`. Parts are joined on the device, so a page is one transfer."""
    rows, joined = _staging(ops, caches, pages)
    for cache, part in zip(caches, _parts(joined, caches), strict=True):
        part.copy_(cache[rows])
    return [ops.read(page) for page in joined]


def write_pages(
    ops: Backend, caches: Sequence[Tensor], pages: Sequence[int], data: Sequence[Array]
) -> None:
    """Implement `Backend.write_pages`. What `read_pages` gave on a GPU is in pinned memory."""
    rows, joined = _staging(ops, caches, pages)
    for page, array in zip(joined, data, strict=True):
        page.copy_(torch.from_numpy(array))
    for cache, part in zip(caches, _parts(joined, caches), strict=True):
        cache[rows] = part


def _staging(ops: Backend, caches: Sequence[Tensor], pages: Sequence[int]) -> tuple[Tensor, Tensor]:
    rows = ops.zeros((len(pages),), np.int32)
    ops.write(rows, np.array(pages, np.int32))  # unlike `upload`, this waits for no step
    return rows, ops.zeros((len(pages), sum(cache.shape[1] for cache in caches)), np.uint8)


def _parts(joined: Tensor, caches: Sequence[Tensor]) -> list[Tensor]:
    return list(joined.split([cache.shape[1] for cache in caches], 1)) if caches else []

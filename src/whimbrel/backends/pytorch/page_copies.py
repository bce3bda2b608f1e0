"""Joins a page's parts in all caches on a PyTorch device, so that the page is one transfer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from whimbrel.ops.backend import Backend


def page_bytes(cache: Tensor, pages: int) -> Tensor:
    return cache.view(pages, -1).view(torch.uint8)


def empty_pages(ops: Backend, caches: Sequence[Tensor], count: int) -> Tensor:
    """Uint8 `[count, bytes in all caches]`."""
    joined: Tensor = ops.zeros((count, sum(cache.shape[1] for cache in caches)), np.uint8)
    return joined


def join_pages(ops: Backend, caches: Sequence[Tensor], pages: Sequence[int]) -> Tensor:
    """Copy `pages` into the rows of uint8 `[pages, bytes in all caches]`."""
    if not caches:
        return empty_pages(ops, caches, len(pages))
    rows = _indices(ops, pages)
    return torch.cat([words[rows] for words in _as_words(caches)], 1).view(torch.uint8)


def split_pages(
    ops: Backend, caches: Sequence[Tensor], pages: Sequence[int], joined: Tensor
) -> None:
    """Copy the rows of `joined` into `pages`."""
    if caches:
        rows, targets = _indices(ops, pages), _as_words(caches)
        parts = joined.view(targets[0].dtype).split([words.shape[1] for words in targets], 1)
        for words, part in zip(targets, parts, strict=True):
            words[rows] = part


def _indices(ops: Backend, pages: Sequence[int]) -> Tensor:
    rows: Tensor = ops.zeros((len(pages),), np.int64)
    ops.write(rows, np.array(pages, np.int64))  # unlike `upload`, this waits for no step
    return rows


def _as_words(caches: Sequence[Tensor]) -> list[Tensor]:
    """PyTorch indexes an element at a time, so wider ones are faster."""
    fits = all(cache.shape[1] % 4 == 0 for cache in caches)
    return [cache.view(torch.int32) if fits else cache for cache in caches]

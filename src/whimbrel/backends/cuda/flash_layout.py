"""A batch's lengths and masks on the host, where FlashInfer's plans are made from them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from whimbrel.ops.attention import MASK_BITS
from whimbrel.ops.tensor import Array


class Columns(NamedTuple):
    """Some requests of a `Batch`, on the device. `page_starts` has no spare entry."""

    query_starts: Tensor
    key_lengths: Tensor
    page_starts: Tensor
    masks: Tensor | None
    pages: Tensor


@dataclass(frozen=True)
class Layout:
    """The same on the host, but for the page tables. The first query is row 0."""

    query_starts: Array
    key_lengths: Array
    page_starts: Array
    masks: Array  # empty if there are none
    pages: Tensor

    @classmethod
    def read(cls, columns: Columns) -> Self:
        """Copy the columns to the host, which waits for all work before."""
        parts = [column for column in columns[:4] if column is not None]
        flat = torch.cat(parts).cpu().numpy().astype(np.int64)
        starts, lengths, tables, masks = np.split(flat, np.cumsum([len(p) for p in parts[:3]]))
        return cls(starts - starts[0], lengths, tables, masks, columns.pages)

    @classmethod
    def blank(cls, requests: int, tokens: int, device: torch.device) -> Self:
        """Requests with no cached keys, which share the tokens out evenly, all in page 0."""
        starts, zeros = np.arange(requests + 1) * tokens // requests, np.zeros(tokens, np.int64)
        pages = torch.zeros(tokens, dtype=torch.int32, device=device)
        return cls(starts, np.diff(starts), zeros[:requests], zeros, pages)

    @property
    def queries(self) -> Array:
        """`[requests]`: the number of each one's tokens."""
        return np.diff(self.query_starts)

    @property
    def places(self) -> Array:
        """`[tokens]`: the index of each token's own key."""
        cached = self.by_token(self.key_lengths - self.query_starts[1:])
        places: Array = cached + np.arange(len(cached))
        return places

    def by_token(self, values: Array) -> Array:
        """Give each token its request's value: `[requests]` → `[tokens]`."""
        return values.repeat(self.queries)

    def least(self, values: Array) -> Array:
        """The least value among each request's tokens: `[tokens]` → `[requests]`."""
        return np.minimum.reduceat(values, self.query_starts[:-1])

    def branches(self) -> tuple[Array, Array]:
        """The last keys of each token's request, and whether each is on the token's branch.

        Both are `[tokens, count]`. All earlier keys are on it, as are those of a negative index.
        """
        count = self.queries.max() + MASK_BITS
        keys = self.by_token(self.key_lengths)[:, None] + np.arange(-count, 0)
        back = self.places[:, None] - keys
        is_masked = (back > 0) & (self.masks[:, None] >> np.clip(back - 1, 0, MASK_BITS) & 1 > 0)
        return keys, (keys < 0) | ((back >= 0) & ~is_masked)

    def page_lists(self, counts: Array, skipped: Array | int = 0) -> tuple[Array, Tensor]:
        """So many pages of each request, after those `skipped`, end to end.

        Returns offsets `[requests + 1]`, and the pages on the device.
        """
        starts = offsets(counts)
        entries = np.arange(starts[-1]) + (self.page_starts + skipped - starts[:-1]).repeat(counts)
        return starts, self.pages[self.upload(entries)]

    def upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.pages.device, non_blocking=True)


def offsets(counts: Array) -> Array:
    """Where each of these runs starts if they lie end to end, and where the last one ends."""
    return np.concatenate(([0], counts.cumsum()))


def as_int32(array: Array) -> Tensor:
    """The host tensor that a plan takes."""
    return torch.from_numpy(array.astype(np.int32))

"""Descriptions of caches as plain data, so that the scheduler needs no knowledge of layers."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

RESERVED_PAGE = 0
"""The page that padding rows read and write. No request is ever given it."""

Key = tuple[int, bytes]
"""Names a cached page: its group's index, and the hash of the prefix that ends with it."""

CacheKind = Literal["full", "window", "state", "encoder"]
"""What a cache keeps for a request. All caches of one kind form a group, and share page tables.

- `full`: entries for all of its tokens.
- `window`: entries for its last `length` tokens, the current one included.
- `state`: one entry, which sums up all tokens so far and fills a page. A layer starts from zero
  at position 0, and otherwise from what the page holds.
- `encoder`: `length` entries, which an encoder writes once.
"""


@dataclass(frozen=True)
class CacheSpec:
    """One layer's cache: an entry for every `tokens_per_entry` tokens, in the last one's page.

    Attention declares `(2, kv_heads, head_dim)`: keys, then values, in an order that is the back
    end's own. An entry with one axis is a plain row, in a tensor `[pages, entries, row]`.
    """

    entry_shape: tuple[int, ...]
    dtype: str
    tokens_per_entry: int = 1
    kind: CacheKind = "full"
    length: int = 0  # see `CacheKind`
    is_latent: bool = False  # whether it is that of latent attention

    def with_window(self, window: int | None) -> Self:
        """The same entries, kept for the last `window` tokens, or for all if that is `None`."""
        return replace(self, kind="window" if window else "full", length=window or 0)

    def page_entries(self, page_size: int) -> int:
        return 1 if self.kind == "state" else max(page_size // self.tokens_per_entry, 1)

    def page_elements(self, page_size: int) -> int:
        return self.page_entries(page_size) * math.prod(self.entry_shape)


@dataclass(frozen=True)
class GroupCapacity:
    """The size of one cache group."""

    kind: CacheKind
    pages: int  # the reserved page included
    length: int = 0  # the largest of its caches'


@dataclass(frozen=True)
class ImageCapacity:
    """What the scheduler and the runner know of a model's images."""

    tokens: int  # whose features are kept
    # The work of encoding an image, in tokens of a step's budget: for each token, and each pair.
    token_cost: float
    pair_cost: float
    bidirectional: bool = False  # whether its tokens see each other, and so run in one chunk
    mrope: bool = False  # whether it takes only as many positions as its longer side has tokens

    def cost(self, tokens: int) -> int:
        return max(math.ceil(tokens * (self.token_cost + tokens * self.pair_cost)), 1)

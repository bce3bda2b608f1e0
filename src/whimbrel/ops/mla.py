"""DeepSeek's multi-head latent attention (MLA), whose cache holds one vector for each token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from whimbrel.core.cache import CacheSpec
from whimbrel.ops.batch import Batch
from whimbrel.ops.linear import LinearOps
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import FLOAT8, Tensor
from whimbrel.ops.weights import Packed

SCALE_BYTES = 4

LATENT_GROUP = 128
"""Values of an FP8 latent that share a scale."""

SMALLEST_PEAK = 1e-4
"""An FP8 scale is chosen as if the largest magnitude were at least this."""


@dataclass(frozen=True)
class LatentFormat:
    """A row is the plain values, then the rotary ones.

    In FP8 it is bytes: the plain values, a float32 scale for each `LATENT_GROUP` of them, and the
    rotary values in BF16.
    """

    plain: int
    rotary: int
    dtype: str

    @property
    def is_fp8(self) -> bool:
        return self.dtype == str(FLOAT8)

    @property
    def rotary_at(self) -> int:
        """In an FP8 row, in bytes."""
        return self.plain + SCALE_BYTES * -(-self.plain // LATENT_GROUP)

    def spec(self, ratio: int = 1, window: int | None = None) -> CacheSpec:
        if self.is_fp8:
            return CacheSpec((self.rotary_at + 2 * self.rotary,), "uint8", ratio, window)
        return CacheSpec((self.plain + self.rotary,), self.dtype, ratio, window)


@dataclass(frozen=True)
class PartialRope:
    """RoPE on part of a vector."""

    cos_sin: Tensor  # float32 [positions, rotary]: the cosines, then the sines
    leading: bool = False  # whether the first `rotary` values turn, or the last
    interleaved: bool = True  # pairs are (2i, 2i + 1), or else (i, i + rotary / 2)


@dataclass(frozen=True)
class KeyRanges:
    """The entries of a cache that each query may see: `starts[t] ≤ j < ends[t]`, all int32.

    With `E` entries to a page, entry `j` is row `j % E` of page
    `pages[tables[t] + (j // E + 1) · stride − 1]`. Without tables, the cache is one long page.
    """

    ends: Tensor
    limit: int  # no end is larger
    starts: Tensor | None = None
    tables: Tensor | None = None
    pages: Tensor | None = None
    stride: int = 1  # pages to an entry, if an entry stands for more tokens than a page holds
    masks: Tensor | None = None  # as in `Batch`; `j` then counts along the token's own branch
    run: int = 1  # a hint: about so many tokens in a row have the same table


class Latents(NamedTuple):
    """Keys to attend to: all that are in sight, or only those that `select` chose."""

    cache: Tensor  # [pages, entries, row]
    ranges: KeyRanges
    chosen: Tensor | None = None


class UpProjection(NamedTuple):
    """Stacks with one matrix for each head."""

    keys: Packed  # [latent, plain]: takes a query's plain part into the latent space
    values: Packed  # [value, latent]
    heads: int


class MlaOps(ABC):
    """Ops on caches of latents. A tensor's last axis is contiguous; the others have any stride."""

    linear: LinearOps  # which packed the stacks of an `UpProjection`

    @abstractmethod
    def key_ranges(self, batch: Batch, ratio: int = 1, window: int | None = None) -> KeyRanges:
        """What each token sees of a cache with one entry for every `ratio` tokens."""

    @abstractmethod
    def rotate(
        self, x: Tensor, positions: Tensor, rope: PartialRope, *, inverse: bool = False
    ) -> None:
        """Turn `[tokens, heads, width]` in place."""

    @abstractmethod
    def store_latents(
        self,
        x: Tensor,
        norm: Norm,
        rope: PartialRope,
        format: LatentFormat,
        cache: Tensor,
        batch: Batch,
        ratio: int = 1,
    ) -> None:
        """Norm the leading values of `[tokens, width]` that `norm` covers, turn, and store.

        Only the last token of every `ratio` is stored, turned to the position of the first.
        A slot of −1 is skipped.
        """

    @abstractmethod
    def attend(
        self,
        plain: Tensor,
        rotary: Tensor,
        keys: Sequence[Latents],
        format: LatentFormat,
        scale: float,
        *,
        whole_values: bool = False,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """One softmax over one or two sets of keys, for queries `[tokens, heads, …]` in two parts.

        A key's plain part is its value too, or with `whole_values` all of it.
        """

    def attend_projected(
        self,
        plain: Tensor,
        rotary: Tensor,
        up: UpProjection,
        keys: Latents,
        format: LatentFormat,
        scale: float,
        batch: Batch,
    ) -> Tensor:
        """Multi-head latent attention, `[tokens, heads, value]`. This is its absorbed form."""
        mixed = self.attend(
            self.linear.grouped_linear(plain, up.keys), rotary, [keys], format, scale
        )
        return self.linear.grouped_linear(mixed, up.values)

    @abstractmethod
    def compress(
        self,
        values: Tensor,
        gates: Tensor,
        bias: Tensor,
        state: Tensor,
        batch: Batch,
        *,
        overlap: bool,
    ) -> Tensor:
        """Pool every `ratio` tokens by a softmax of `gates + bias` over them, channel by channel.

        `bias` is `[ratio, width]`; `state` is a cache of `values` and `gates`, both
        `[tokens, width]`. With `overlap`, the first half of the channels is taken from the group
        before, and pooled with the second. The last token of a group gets the result.
        """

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
"""The number of values of an FP8 latent that share a scale."""

SMALLEST_PEAK = 1e-4
"""An FP8 scale is chosen as if the largest magnitude were at least this."""


@dataclass(frozen=True)
class LatentFormat:
    """The layout of a cached latent: `plain` values without RoPE, then `rotary` ones with it.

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
        """The byte offset of the rotary values in an FP8 row."""
        return self.plain + SCALE_BYTES * -(-self.plain // LATENT_GROUP)

    def spec(self, ratio: int = 1, window: int | None = None) -> CacheSpec:
        width = self.rotary_at + 2 * self.rotary if self.is_fp8 else self.plain + self.rotary
        dtype = "uint8" if self.is_fp8 else self.dtype
        return CacheSpec((width,), dtype, ratio, is_latent=True).with_window(window)


@dataclass(frozen=True)
class PartialRope:
    """RoPE on part of a vector."""

    cos_sin: Tensor  # float32 [positions, rotary]: the cosines, then the sines
    leading: bool = False  # whether the first `rotary` values are rotated, or the last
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
    """A cache of keys to attend to: all those in `ranges`, or only those that `select` chose."""

    cache: Tensor  # [pages, entries, row]
    ranges: KeyRanges
    chosen: Tensor | None = None


class UpProjection(NamedTuple):
    """MLA's up projections of keys and values, as stacks with one matrix for each head."""

    keys: Packed  # [latent, plain]: takes a query's plain part into the latent space
    values: Packed  # [value, latent]
    heads: int


class MlaOps(ABC):
    """Ops on caches of latents. A tensor's last axis is contiguous; the others have any stride."""

    linear: LinearOps  # which packed the stacks of an `UpProjection`

    @abstractmethod
    def key_ranges(self, batch: Batch, ratio: int = 1, window: int | None = None) -> KeyRanges:
        """The keys that each token may attend to, in a cache with an entry for `ratio` tokens."""

    @abstractmethod
    def rotate(
        self, x: Tensor, positions: Tensor, rope: PartialRope, *, inverse: bool = False
    ) -> None:
        """Apply RoPE, or its inverse, to `[tokens, heads, width]` in place."""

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
        """Norm latents `[tokens, width]`, apply RoPE, and write them to `cache`.

        `norm` may cover only the leading values. Only the last token of every `ratio` is stored,
        rotated to the position of the first. A slot of −1 is skipped.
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
        """Attend in the latent space, with one softmax over one or two sets of keys.

        Queries come in two parts, each `[tokens, heads, …]`. A key's plain part is its value too,
        or with `whole_values` all of it.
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
        """Attend through the up projections, and return `[tokens, heads, value]`.

        This default is the absorbed form, which never expands the keys.
        """
        absorbed = self.linear.grouped_linear(plain, up.keys)
        mixed = self.attend(absorbed, rotary, [keys], format, scale)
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

"""The ops of DeepSeek's attention, whose cache holds one vector a token for all heads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from whimbrel.ops.batch import Batch
from whimbrel.ops.entries import IndexFormat, LatentFormat
from whimbrel.ops.params import Norm
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Packed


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


class IndexVectors(NamedTuple):
    """The indexer's queries `[tokens, heads, …]`, or its keys `[pages, entries, …]`."""

    values: Tensor  # the last axis is `IndexFormat.value_bytes` of uint8
    scales: Tensor | None  # 4 of uint8: a float32, or MXFP4's exponents


@dataclass(frozen=True)
class Columns:
    """How a row of the indexer's logits is laid out. By default, column `c` is key `c`."""

    count: int
    relative: bool = False  # column c is key `start + c`
    clean: bool = False  # columns out of sight hold −inf; otherwise they are unspecified
    blocks: Tensor | None = (
        None  # column c · size + o is key (blocks[t, c] · size + start % size + o)
    )
    block_size: int = 1


class UpProjection(NamedTuple):
    """Stacks with one matrix for each head."""

    keys: Packed  # [latent, plain]: takes a query's plain part into the latent space
    values: Packed  # [value, latent]
    heads: int


@dataclass(frozen=True)
class Mixing:
    """A hyper-connection over n streams: n logits read them, and n + n² more may write."""

    scales: Tensor  # float32, one for each logit
    bias: Tensor
    norm_eps: float
    eps: float
    iterations: int  # of Sinkhorn's normalisation


class LatentOps(ABC):
    """A back end's `latent`. A tensor's last axis is contiguous; the others may have any stride."""

    @abstractmethod
    def key_ranges(self, batch: Batch, ratio: int = 1, window: int | None = None) -> KeyRanges:
        """What each token sees of a cache with one entry for every `ratio` tokens."""

    @abstractmethod
    def rotate(
        self, x: Tensor, positions: Tensor, rope: PartialRope, *, inverse: bool = False
    ) -> None:
        """Turn `[tokens, heads, width]` in place."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, weight: Packed) -> Tensor:
        """`[tokens, groups, columns]` → `[tokens, groups, rows]`, by a stack of matrices."""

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
        mixed = self.attend(self.grouped_linear(plain, up.keys), rotary, [keys], format, scale)
        return self.grouped_linear(mixed, up.values)

    # The indexer

    @abstractmethod
    def index_queries(
        self,
        q: Tensor,
        weights: Tensor,
        positions: Tensor,
        rope: PartialRope,
        format: IndexFormat,
        scales: tuple[float, float],
    ) -> tuple[IndexVectors, Tensor]:
        """Turn and encode `[tokens, heads, width]`, after rounding the turned values to BF16.

        Also returns float32 `weights` `[tokens, heads]`, times any FP8 scale, then both `scales`.
        The float32 format rounds nothing.
        """

    @abstractmethod
    def store_index_keys(
        self,
        x: Tensor,
        norm: Norm,
        rope: PartialRope,
        format: IndexFormat,
        keys: IndexVectors,
        batch: Batch,
        ratio: int = 1,
    ) -> None:
        """As `store_latents`. All values are rounded to BF16 before they are encoded."""

    @abstractmethod
    def index_logits(
        self,
        q: IndexVectors,
        weights: Tensor,
        keys: IndexVectors,
        format: IndexFormat,
        ranges: KeyRanges,
        columns: Columns,
    ) -> Tensor:
        """Float32 `[tokens, columns]`: `Σ weights · max(0, q · key)` over the heads."""

    @abstractmethod
    def select(
        self,
        q: IndexVectors,
        weights: Tensor,
        keys: IndexVectors,
        format: IndexFormat,
        ranges: KeyRanges,
        count: int,
    ) -> Tensor:
        """Int32 `[tokens, count]`: the keys with the largest logits, the earlier on a tie.

        They are counted from the row's start and followed by −1. A CPU lists them in ascending
        order. Scratch memory is bounded, however many keys there are.
        """

    # DeepSeek-V4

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

    @abstractmethod
    def spread_streams(self, x: Tensor, count: int) -> Tensor:
        """`[tokens, hidden]` → `[tokens, count, hidden]`, all the same."""

    @abstractmethod
    def read_streams(
        self, streams: Tensor, logits: Tensor, mixing: Mixing
    ) -> tuple[Tensor, Tensor]:
        """A weighted sum of `[tokens, n, hidden]`, and the float32 routes for `write_streams`.

        `logits` come from the streams as they are; the op divides them by their root mean square.
        """

    @abstractmethod
    def write_streams(self, x: Tensor, streams: Tensor, routes: Tensor) -> Tensor:
        """New streams: `out[j] = routes[j] · x + Σ routes[n + i · n + j] · streams[i]`."""

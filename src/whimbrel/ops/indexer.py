"""The indexer of DeepSeek's sparse attention, which chooses the keys that a query attends to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

from whimbrel.core.cache import CacheSpec
from whimbrel.ops.batch import Batch
from whimbrel.ops.mla import SCALE_BYTES, KeyRanges, PartialRope
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor

IndexEncoding = Literal["float32", "fp8", "mxfp4"]


@dataclass(frozen=True)
class IndexFormat:
    """How the indexer's queries and keys are quantised.

    FP8 has a power-of-two scale for each vector, and MXFP4 one for every 32 values. The engine
    keeps values and scales in separate caches. In `whimbrel.kernels`, a page of keys holds all
    their values, and then all their scales.
    """

    width: int
    encoding: IndexEncoding
    hadamard: bool = False  # spreads outliers before rounding, and leaves exact logits as they are

    @property
    def value_bytes(self) -> int:
        return self.width * {"float32": 32, "fp8": 8, "mxfp4": 4}[self.encoding] // 8

    def specs(self, ratio: int = 1) -> list[CacheSpec]:
        """The caches of values and of scales, with one key for every `ratio` tokens."""
        return [CacheSpec((size,), "uint8", ratio) for size in (self.value_bytes, SCALE_BYTES)]


class IndexVectors(NamedTuple):
    """The indexer's queries `[tokens, heads, …]`, or its keys `[pages, entries, …]`."""

    values: Tensor  # the last axis is `IndexFormat.value_bytes` of uint8
    scales: Tensor | None  # 4 of uint8: a float32, or MXFP4's exponents


class IndexOperands(NamedTuple):
    """The queries and keys that the indexer scores against each other."""

    q: IndexVectors
    weights: Tensor  # float32 [tokens, heads]; `index_queries` returns both
    keys: IndexVectors
    format: IndexFormat
    ranges: KeyRanges


@dataclass(frozen=True)
class Columns:
    """How a row of the indexer's logits is laid out. By default, column `c` is key `c`.

    At most one of `relative`, `clean` and `blocks` may be set.
    """

    count: int
    relative: bool = False  # column c is key `start + c`
    clean: bool = False  # keys outside a token's range get −inf; otherwise they are unspecified
    # With size = block_size, column c · size + o is key (blocks[t, c] · size + start % size + o).
    blocks: Tensor | None = None
    block_size: int = 1


class IndexerOps(ABC):
    """Ops on the indexer's queries and keys. Strides are as in `MlaOps`."""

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
        """Apply RoPE to queries `[tokens, heads, width]`, and quantise them.

        The rotated values are first rounded to BF16; the float32 format rounds nothing. Also
        returns float32 `weights` `[tokens, heads]`, times any FP8 scale and then both `scales`.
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
        """Norm, rotate, quantise and store keys `[tokens, width]`, as `store_latents` does.

        All values are rounded to BF16 before they are quantised.
        """

    @abstractmethod
    def index_logits(self, operands: IndexOperands, columns: Columns) -> Tensor:
        """Score keys as `Σ weights · max(0, q · key)` over heads: float32 `[tokens, columns]`."""

    @abstractmethod
    def select(self, operands: IndexOperands, count: int) -> Tensor:
        """Choose each token's `count` keys with the largest logits: int32 `[tokens, count]`.

        The earlier key wins a tie. Keys are counted from the start of the token's range, and
        followed by −1. A CPU lists them in ascending order. Scratch memory is bounded, however many
        keys there are.
        """

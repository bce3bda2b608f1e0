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
    """FP8 has a power-of-two scale for each vector, and MXFP4 one for every 32 values.

    The engine keeps values and scales in a cache each. In `whimbrel.kernels`, a page of keys holds
    all their values, and then all their scales.
    """

    width: int
    encoding: IndexEncoding
    hadamard: bool = False  # spreads outliers before rounding, and leaves exact logits as they are

    @property
    def value_bytes(self) -> int:
        return self.width * {"float32": 32, "fp8": 8, "mxfp4": 4}[self.encoding] // 8

    def specs(self, ratio: int = 1) -> list[CacheSpec]:
        return [CacheSpec((size,), "uint8", ratio) for size in (self.value_bytes, SCALE_BYTES)]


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

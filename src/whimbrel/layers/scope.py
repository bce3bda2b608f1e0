"""`Scope`, through which a layer reads its weights and declares its caches."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.sharding import Share, take_columns
from whimbrel.core.cache import CacheSpec
from whimbrel.core.settings import IndexerDType, KvCacheDType, Quantization
from whimbrel.distributed.ranks import Place, Ranks
from whimbrel.layers.adapters import Adapters
from whimbrel.layers.journal import Journal
from whimbrel.layers.rope import Rope
from whimbrel.layers.tables import Tables
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import FLOAT8, Array, Tensor
from whimbrel.ops.weights import Source, Weight, take_rows


@dataclass
class Cache:
    """A layer's cache. The engine allocates `storage` once it knows what memory is left."""

    spec: CacheSpec
    storage: Tensor = None

    def view(self, batch: Batch) -> Batch:
        """Return `batch`, with the slots and pages of this cache's group."""
        return batch.for_group(self.spec.kind)


class NormKind(NamedTuple):
    """The options of a norm: RMSNorm, or LayerNorm if it is `centered`."""

    eps: float
    offset: float = 0.0  # added to the stored weight, in float32
    centered: bool = False
    biased: bool = False
    learned: bool = True  # if not, nothing is stored


@dataclass(frozen=True)
class Scope:
    """A module's path in a checkpoint, with the back end and the settings to load it with.

    Dividing gives a child: `scope / "model" / "layers" / 0`.
    """

    ops: Backend
    checkpoint: Checkpoint
    quantization: Quantization | None
    positions: int  # no token will sit at this position or beyond
    kv_cache_dtype: KvCacheDType = "auto"
    indexer_dtype: IndexerDType = "auto"
    ranks: Ranks = field(default_factory=Ranks)
    frees_windows: bool = True  # whether a windowed layer's old pages are given back
    caches: list[Cache] = field(default_factory=list)  # shared by the whole tree, as are the next
    tables: Tables = field(default_factory=Tables)
    adapters: Adapters = field(default_factory=Adapters)
    journal: Journal = field(default_factory=Journal)
    name: str = ""

    def __truediv__(self, child: str | int) -> Self:
        return replace(self, name=f"{self.name}.{child}" if self.name else str(child))

    @property
    def is_stored(self) -> bool:
        return self.checkpoint.has(self.name)

    @property
    def cache_dtype(self) -> str:
        return FLOAT8.name if self.kv_cache_dtype == "fp8" else self.ops.dtype.name

    def find(self, *spellings: str) -> Self:
        """Return the first of these children that is stored, or else the first, for errors."""
        children = [self / name for name in spellings]
        return next((child for child in children if child.is_stored), children[0])

    def for_draft_head(self) -> Self:
        """The same, in the format that the back end gives such a head unless a flag names one."""
        return replace(self, quantization=self.quantization or self.ops.draft_head_quantization)

    def without_adapters(self) -> Self:
        return replace(self, adapters=Adapters())

    def skip(self) -> None:
        """Allow this module's tensors to stay unread, which is otherwise an error."""
        self.checkpoint.skip(self.name)

    def inner_span(self, inner: int, place: Place) -> slice:
        """Return a rank's slice of an MLP's intermediate size, aligned to quantisation groups."""
        return place.span(
            inner, max(self.checkpoint.shard_alignment, 128 if self.quantization else 0)
        )

    def matrix(
        self, rows: int, columns: int, *, bias: bool = False, outputs: slice | Array | None = None
    ) -> Weight:
        """Read a linear layer's weight `[rows, columns]`, or only the rows in `outputs`."""
        only = Share(outputs, slice(0, columns)) if isinstance(outputs, slice) else None
        weight = self.checkpoint.matrix(self.name, rows, columns, bias=bias, only=only)
        if outputs is not None and weight.shape[0] == rows:
            weight = take_rows(weight, outputs)
        return self._with_source(weight, (rows, columns), outputs, slice(None))

    def columns(
        self, rows: int, columns: int, span: slice, *, bias: bool = False
    ) -> tuple[Weight, slice | Array]:
        """Read the columns `span` of a weight `[rows, columns]`, as `take_columns` returns them."""
        only = Share(slice(0, rows), span)
        weight = self.checkpoint.matrix(self.name, rows, columns, bias=bias, only=only)
        weight, inputs = (weight, span) if weight.shape[1] < columns else take_columns(weight, span)
        return self._with_source(weight, (rows, columns), None, inputs), inputs

    def _with_source(
        self,
        weight: Weight,
        shape: tuple[int, int],
        outputs: slice | Array | None,
        inputs: slice | Array,
    ) -> Weight:
        if not self.adapters.slots:
            return weight
        rows = np.arange(shape[0])[slice(None) if outputs is None else outputs]
        return replace(weight, source=Source(self.name, shape, rows, inputs))

    def stacked(
        self, rows: int, columns: int, index: int, count: int, *, transposed: bool = False
    ) -> Weight:
        """Read matrix `index` of a stack `[count, rows, columns]`."""
        place = index, count
        return self.checkpoint.stacked(self.name, rows, columns, place, transposed=transposed)

    def array(self, *shape: int) -> Array:
        """Read the tensor of exactly this name, in float32."""
        if len(shape) == 1:
            return self.checkpoint.vector(self.name, shape[0])
        return self.checkpoint.array(self.name, shape)

    def norm(self, width: int, kind: NormKind) -> Norm:
        """Load a norm whose weight is `[width]`."""
        weight = (self / "weight").array(width) if kind.learned else np.ones(width, np.float32)
        bias = self.ops.upload((self / "bias").array(width)) if kind.biased else None
        return Norm(self.ops.upload(weight + kind.offset), kind.eps, kind.centered, bias)

    def rope_table(self, rope: Rope, width: int) -> Tensor:
        """Return RoPE's cosines and sines `[positions, width]`, which layers share."""
        rows = partial(rope.table, width=width)
        return self.tables.get((rope, width), self.ops, self.positions, rows)

    def declare_cache(self, spec: CacheSpec) -> Cache:
        """Register a cache for the engine to allocate once the model has loaded."""
        if spec.kind == "window" and not self.frees_windows:
            spec = spec.with_window(None)
        self.caches.append(Cache(spec))
        return self.caches[-1]

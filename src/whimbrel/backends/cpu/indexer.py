"""The indexer of sparse attention on the C++ kernels."""

from dataclasses import dataclass

from whimbrel import _native
from whimbrel.ops.batch import Batch
from whimbrel.ops.indexer import Columns, IndexerOps, IndexFormat, IndexOperands, IndexVectors
from whimbrel.ops.mla import PartialRope
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Array


@dataclass
class CpuIndexer(IndexerOps):
    native: _native.Cpu

    def index_queries(
        self,
        q: Array,
        weights: Array,
        positions: Array,
        rope: PartialRope,
        format: IndexFormat,
        scales: tuple[float, float],
    ) -> tuple[IndexVectors, Array]:
        values, exponents, folded = self.native.index_queries(
            q, weights, positions, rope, format, *scales
        )
        return IndexVectors(values, exponents if format.encoding == "mxfp4" else None), folded

    def store_index_keys(
        self,
        x: Array,
        norm: Norm,
        rope: PartialRope,
        format: IndexFormat,
        keys: IndexVectors,
        batch: Batch,
        ratio: int = 1,
    ) -> None:
        self.native.store_index_keys(x, norm, rope, format, keys, batch, ratio)

    def index_logits(self, operands: IndexOperands, columns: Columns) -> Array:
        return self.native.index_logits(*operands, columns)

    def select(self, operands: IndexOperands, count: int) -> Array:
        return self.native.select(*operands, count)

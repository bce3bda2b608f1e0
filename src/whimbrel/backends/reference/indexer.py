"""The indexer of sparse attention in NumPy."""

from dataclasses import dataclass

import numpy as np

from whimbrel.backends.reference import entries
from whimbrel.backends.reference.mla import key_span, locate, rows_to_store
from whimbrel.ops.batch import Batch
from whimbrel.ops.indexer import Columns, IndexerOps, IndexFormat, IndexOperands, IndexVectors
from whimbrel.ops.mla import PartialRope
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Array


@dataclass
class ReferenceIndexer(IndexerOps):
    page_size: int

    def index_queries(
        self,
        q: Array,
        weights: Array,
        positions: Array,
        rope: PartialRope,
        format: IndexFormat,
        scales: tuple[float, float],
    ) -> tuple[IndexVectors, Array]:
        q = q.copy()
        entries.rotate(q, positions, rope)
        if format.encoding != "float32":
            rotated = entries.rotary_part(q, rope)
            rotated[:] = entries.to_bfloat16(rotated)
        encoded = entries.encode_index(entries.hadamard(q) if format.hadamard else q, format)
        if format.encoding != "mxfp4":
            weights = weights * np.asarray(encoded.scales).view(np.float32)[..., 0]
            encoded = encoded._replace(scales=None)
        return encoded, weights * np.float32(scales[0]) * np.float32(scales[1])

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
        x, places = rows_to_store(x, norm, rope, batch, ratio, self.page_size)
        x = entries.hadamard(x) if format.hadamard else x
        x = x if format.encoding == "float32" else entries.to_bfloat16(x)
        for stored, encoded in zip(keys, entries.encode_index(x, format), strict=True):
            np.asarray(stored)[places] = encoded

    def index_logits(self, operands: IndexOperands, columns: Columns) -> Array:
        q, weights, keys, format, ranges = operands
        out = np.full((len(weights), columns.count), -np.inf, np.float32)
        for token, heads in enumerate(entries.decode_index(q, format)):
            start, end = key_span(ranges, token)
            wanted = np.arange(columns.count)
            if columns.blocks is not None:
                block, offset = np.divmod(wanted, size := columns.block_size)
                wanted = columns.blocks[token, block] * size + start % size + offset
            elif columns.relative:
                wanted += start
            seen = (wanted >= max(start, 0)) & (wanted < end)
            places = locate(ranges, token, wanted[seen], keys.values.shape[1])
            stored = IndexVectors(*(np.asarray(part)[places] for part in keys))
            k = entries.decode_index(stored, format)
            out[token, seen] = weights[token] @ np.maximum(heads @ k.T, 0)
        return out

    def select(self, operands: IndexOperands, count: int) -> Array:
        logits = self.index_logits(operands, Columns(operands.ranges.limit))
        chosen = np.full((len(logits), count), -1, np.int32)
        for token, row in enumerate(logits):
            start, end = key_span(operands.ranges, token)
            seen = np.arange(max(start, 0), end)
            best = np.sort(seen[np.argsort(-row[seen], kind="stable")[:count]])
            chosen[token, : len(best)] = best - start
        return chosen

"""DeepSeek's ops on the native kernels, which take a cache of rows as bytes."""

from collections.abc import Sequence

import numpy as np

from whimbrel import _native
from whimbrel.ops.batch import Batch
from whimbrel.ops.entries import IndexFormat, LatentFormat
from whimbrel.ops.latent import (
    Columns,
    IndexVectors,
    KeyRanges,
    LatentOps,
    Latents,
    Mixing,
    PartialRope,
)
from whimbrel.ops.params import Norm
from whimbrel.ops.tensor import Array


class CpuLatentOps(LatentOps):
    def __init__(self, native: _native.Cpu) -> None:
        self._native = native

    def key_ranges(self, batch: Batch, ratio: int = 1, window: int | None = None) -> KeyRanges:
        starts, ends, tables = self._native.key_ranges(batch, ratio, window or 0)
        stride = max(ratio // _native.PAGE_SIZE, 1)
        return KeyRanges(
            ends, batch.max_keys // ratio, starts, tables, batch.pages, stride, batch.masks
        )

    def rotate(
        self, x: Array, positions: Array, rope: PartialRope, *, inverse: bool = False
    ) -> None:
        self._native.rotate(x, positions, rope, inverse)

    def grouped_linear(self, x: Array, weight: _native.Matrix) -> Array:
        return self._native.grouped_linear(x, weight)

    def store_latents(
        self,
        x: Array,
        norm: Norm,
        rope: PartialRope,
        format: LatentFormat,
        cache: Array,
        batch: Batch,
        ratio: int = 1,
    ) -> None:
        self._native.store_latents(x, norm, rope, format, cache.view(np.uint8), batch, ratio)

    def attend(
        self,
        plain: Array,
        rotary: Array,
        keys: Sequence[Latents],
        format: LatentFormat,
        scale: float,
        *,
        whole_values: bool = False,
        sinks: Array | None = None,
    ) -> Array:
        keys = [each._replace(cache=each.cache.view(np.uint8)) for each in keys]
        return self._native.attend_latents(plain, rotary, keys, format, scale, whole_values, sinks)

    def index_queries(
        self,
        q: Array,
        weights: Array,
        positions: Array,
        rope: PartialRope,
        format: IndexFormat,
        scales: tuple[float, float],
    ) -> tuple[IndexVectors, Array]:
        values, exponents, folded = self._native.index_queries(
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
        self._native.store_index_keys(x, norm, rope, format, keys, batch, ratio)

    def index_logits(
        self,
        q: IndexVectors,
        weights: Array,
        keys: IndexVectors,
        format: IndexFormat,
        ranges: KeyRanges,
        columns: Columns,
    ) -> Array:
        return self._native.index_logits(q, weights, keys, format, ranges, columns)

    def select(
        self,
        q: IndexVectors,
        weights: Array,
        keys: IndexVectors,
        format: IndexFormat,
        ranges: KeyRanges,
        count: int,
    ) -> Array:
        return self._native.select(q, weights, keys, format, ranges, count)

    def compress(
        self, values: Array, gates: Array, bias: Array, state: Array, batch: Batch, *, overlap: bool
    ) -> Array:
        return self._native.compress(
            values, gates, bias, state, batch.slots, self.key_ranges(batch), overlap
        )

    def spread_streams(self, x: Array, count: int) -> Array:
        return self._native.spread_streams(x, count)

    def read_streams(self, streams: Array, logits: Array, mixing: Mixing) -> tuple[Array, Array]:
        return self._native.read_streams(streams, logits, mixing)

    def write_streams(self, x: Array, streams: Array, routes: Array) -> Array:
        return self._native.write_streams(x, streams, routes)

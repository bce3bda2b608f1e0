"""Multi-head latent attention on the C++ kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from whimbrel import _native
from whimbrel.ops.batch import Batch
from whimbrel.ops.linear import LinearOps
from whimbrel.ops.mla import KeyRanges, LatentFormat, Latents, MlaOps, PartialRope
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Array


@dataclass
class CpuMla(MlaOps):
    native: _native.Cpu
    linear: LinearOps

    def key_ranges(self, batch: Batch, ratio: int = 1, window: int | None = None) -> KeyRanges:
        starts, ends, tables = self.native.key_ranges(batch, ratio, window or 0)
        limit, stride = batch.max_keys // ratio, max(ratio // _native.PAGE_SIZE, 1)
        return KeyRanges(ends, limit, starts, tables, batch.pages, stride, batch.masks)

    def rotate(
        self, x: Array, positions: Array, rope: PartialRope, *, inverse: bool = False
    ) -> None:
        self.native.rotate(x, positions, rope, inverse)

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
        self.native.store_latents(x, norm, rope, format, cache.view(np.uint8), batch, ratio)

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
        return self.native.attend_latents(plain, rotary, keys, format, scale, whole_values, sinks)

    def compress(
        self, values: Array, gates: Array, bias: Array, state: Array, batch: Batch, *, overlap: bool
    ) -> Array:
        ranges = self.key_ranges(batch)
        return self.native.compress(values, gates, bias, state, batch.slots, ranges, overlap)

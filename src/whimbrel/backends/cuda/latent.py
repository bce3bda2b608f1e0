"""DeepSeek's ops on a GPU."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from whimbrel.backends.cuda import indexer, latent_attention, linear, rowwise
from whimbrel.backends.cuda.flash import FlashInferLatent
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels import entries
from whimbrel.backends.cuda.kernels import streams as stream_kernels
from whimbrel.backends.cuda.key_ranges import as_argument, key_ranges_of, paging, some_tokens
from whimbrel.backends.cuda.packing import Matrix
from whimbrel.ops.batch import Batch
from whimbrel.ops.entries import LATENT_GROUP, SCALE_BYTES, IndexFormat, LatentFormat
from whimbrel.ops.latent import (
    Columns,
    IndexVectors,
    KeyRanges,
    LatentOps,
    Latents,
    Mixing,
    PartialRope,
    UpProjection,
)
from whimbrel.ops.params import Norm

_HEADS = 16  # that a block turns
_BLOCK = 1024


class CudaLatentOps(LatentOps):
    def __init__(self, gpu: Gpu, page_size: int, flash: FlashInferLatent | None) -> None:
        self._gpu, self._page_size, self._flash = gpu, page_size, flash

    def key_ranges(self, batch: Batch, ratio: int = 1, window: int | None = None) -> KeyRanges:
        return key_ranges_of(batch, self._page_size, ratio, window)

    def rotate(
        self, x: Tensor, positions: Tensor, rope: PartialRope, *, inverse: bool = False
    ) -> None:
        (tokens, heads, width), size = x.shape, rope.cos_sin.shape[1]
        part = x[..., :size] if rope.leading else x[..., width - size :]
        self._gpu.launch(
            entries.rotate, (tokens, blocks(heads, _HEADS)), part, positions, rope.cos_sin,
            heads, *x.stride()[:2], -1.0 if inverse else 1.0,
            _vector(size, rope), _HEADS, power_of_two(size),
        )  # fmt: skip

    def grouped_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.format != "dense":
            groups = range(weight.experts)
            return torch.stack(
                [linear.linear(self._gpu, x[:, g], weight.one(g)) for g in groups], 1
            )
        out = self._gpu.empty(*x.shape[:2], weight.rows, dtype=x.dtype)
        torch.bmm(x.transpose(0, 1), weight.values.mT, out=out.transpose(0, 1))
        return out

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
        block = max(power_of_two(x.shape[1]), LATENT_GROUP)
        self._store(x, norm, rope, _vector(x.shape[1], rope), cache, None, batch, ratio, block)

    def _store(
        self,
        x: Tensor,
        norm: Norm,
        rope: PartialRope,
        vector: entries.Vector,
        values: Tensor,
        scales: Tensor | None,
        batch: Batch,
        ratio: int,
        block: int,
    ) -> None:
        self._gpu.launch(
            entries.store_entries, (len(x),), x, batch.positions, batch.slots, rope.cos_sin,
            norm.weight, norm.bias, values, scales, x.stride(0), len(norm.weight), float(norm.eps),
            *values.stride()[:2], *((0, 0) if scales is None else scales.stride()[:2]),
            vector, norm.centered, ratio, self._page_size, block,
            num_warps=max(block // 256, 1), enable_fp_fusion=False,
        )  # fmt: skip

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
        if self._flash:
            self._flash.check(keys, format)
        options = format, scale, whole_values, sinks
        return latent_attention.absorbed(self._gpu, plain, rotary, keys, *options)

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
        if self._flash and batch.spans:
            self._flash.check([keys], format)
            absorbed = self.grouped_linear(plain, up.keys)
            return self.grouped_linear(
                self._flash(absorbed, rotary, keys.cache, scale, batch), up.values
            )
        long = latent_attention.EXPAND_FROM
        if keys.chosen is not None or batch.max_queries < long or not batch.spans:
            mixed: Tensor = super().attend_projected(plain, rotary, up, keys, format, scale, batch)
            return mixed

        out, end = self._gpu.empty(*plain.shape[:2], up.values.rows, dtype=plain.dtype), 0
        for is_long, spans in groupby(batch.spans, lambda span: span[1] >= long):
            for cached, new in spans if is_long else [(0, sum(new for _, new in spans))]:
                rows, end = slice(end, end + new), end + new
                own = keys._replace(ranges=some_tokens(keys.ranges, rows))
                work = plain[rows], rotary[rows], up, own, format, scale
                if is_long:
                    out[rows] = latent_attention.expanded(self._gpu, *work, cached)
                else:
                    out[rows] = super().attend_projected(*work, batch)
        return out

    def index_queries(
        self,
        q: Tensor,
        weights: Tensor,
        positions: Tensor,
        rope: PartialRope,
        format: IndexFormat,
        scales: tuple[float, float],
    ) -> tuple[IndexVectors, Tensor]:
        gpu, (tokens, heads, width) = self._gpu, q.shape
        values = gpu.empty(tokens, heads, format.value_bytes, dtype=torch.uint8)
        exponents = gpu.empty(tokens, heads, SCALE_BYTES, dtype=torch.uint8)
        folded = gpu.empty(tokens, heads)
        gpu.launch(
            entries.index_queries, (tokens, blocks(heads, _HEADS)), q, weights, positions,
            rope.cos_sin, values, exponents.view(torch.int32), folded,
            heads, *q.stride()[:2], weights.stride(0), format.value_bytes, *map(float, scales),
            _vector(width, rope, format), _HEADS, enable_fp_fusion=False,
        )  # fmt: skip
        return IndexVectors(values, exponents if format.encoding == "mxfp4" else None), folded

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
        assert keys.scales is not None
        vector, scales = _vector(format.width, rope, format), keys.scales.view(torch.int32)
        self._store(x, norm, rope, vector, keys.values, scales, batch, ratio, format.width)

    def index_logits(
        self,
        q: IndexVectors,
        weights: Tensor,
        keys: IndexVectors,
        format: IndexFormat,
        ranges: KeyRanges,
        columns: Columns,
    ) -> Tensor:
        return indexer.logits(self._gpu, q, weights, keys, format, ranges, columns)

    def select(
        self,
        q: IndexVectors,
        weights: Tensor,
        keys: IndexVectors,
        format: IndexFormat,
        ranges: KeyRanges,
        count: int,
    ) -> Tensor:
        return indexer.select(self._gpu, q, weights, keys, format, ranges, count)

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
        gpu, (ratio, width), groups = self._gpu, bias.shape, 2 if overlap else 1
        for x, target in zip((values, gates), state.flatten(0, 1).chunk(2, dim=1), strict=True):
            rowwise.put_rows(gpu, x, target, batch.slots, adds=False)
        ranges = batch.memo.get(KeyRanges) or batch.memo.setdefault(
            KeyRanges, self.key_ranges(batch)
        )
        size, step = width // groups, 4096 // (groups * ratio)
        out = gpu.empty(len(values), size, dtype=values.dtype)
        gpu.launch(
            stream_kernels.compress, (len(out), blocks(size, step)), state, bias,
            as_argument(ranges), out, size, ratio, groups, paging(ranges, state.shape[1]), step,
        )  # fmt: skip
        return out

    def spread_streams(self, x: Tensor, count: int) -> Tensor:
        return x[:, None].repeat(1, count, 1)

    def read_streams(
        self, streams: Tensor, logits: Tensor, mixing: Mixing
    ) -> tuple[Tensor, Tensor]:
        gpu, (tokens, n, width) = self._gpu, streams.shape
        out, routes = (
            gpu.empty(tokens, width, dtype=streams.dtype),
            gpu.empty(tokens, logits.shape[1] - n),
        )
        gpu.launch(
            stream_kernels.read_streams, (tokens,), streams, logits, mixing.scales, mixing.bias,
            out, routes if routes.shape[1] else None, logits.stride(0), width,
            float(mixing.norm_eps), float(mixing.eps), mixing.iterations, n, power_of_two(n),
            _BLOCK,
        )  # fmt: skip
        return out, routes

    def write_streams(self, x: Tensor, streams: Tensor, routes: Tensor) -> Tensor:
        (tokens, n, width), out = streams.shape, self._gpu.empty(*streams.shape, dtype=x.dtype)
        self._gpu.launch(
            stream_kernels.write_streams, (tokens, blocks(width, _BLOCK)), x, streams, routes, out,
            x.stride(0), width, n, power_of_two(n), _BLOCK,
        )  # fmt: skip
        return out


def _vector(width: int, rope: PartialRope, format: IndexFormat | None = None) -> entries.Vector:
    size = rope.cos_sin.shape[1]
    plain = entries.Vector(width, 0 if rope.leading else width - size, size, rope.interleaved)
    return replace(plain, encoding=format.encoding, hadamard=format.hadamard) if format else plain

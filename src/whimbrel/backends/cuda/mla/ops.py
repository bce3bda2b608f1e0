"""Launches the kernels of multi-head latent attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from torch import Tensor

from whimbrel.backends.cuda import dispatch
from whimbrel.backends.cuda.entries import HEADS, store_entries, vector_of
from whimbrel.backends.cuda.flash_planner import Planner, refuse
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels import entries
from whimbrel.backends.cuda.key_ranges import as_argument, paging
from whimbrel.backends.cuda.linear.ops import CudaLinear
from whimbrel.backends.cuda.mla import flash, latent_attention
from whimbrel.backends.cuda.mla.kernels import compressor
from whimbrel.backends.cuda.tensor import store_rows
from whimbrel.backends.pytorch.key_ranges import key_ranges_of, some_tokens
from whimbrel.ops.batch import Batch
from whimbrel.ops.mla import KeyRanges, LatentFormat, Latents, MlaOps, PartialRope, UpProjection
from whimbrel.ops.norm import Norm


@dataclass
class CudaMla(MlaOps):
    gpu: Gpu
    linear: CudaLinear
    page_size: int
    planner: Planner | None  # if FlashInfer attends

    def key_ranges(self, batch: Batch, ratio: int = 1, window: int | None = None) -> KeyRanges:
        return key_ranges_of(batch, self.page_size, ratio, window)

    def rotate(
        self, x: Tensor, positions: Tensor, rope: PartialRope, *, inverse: bool = False
    ) -> None:
        (tokens, heads, width), size = x.shape, rope.cos_sin.shape[1]
        part = x[..., :size] if rope.leading else x[..., width - size :]
        self.gpu.launch(
            entries.rotate, (tokens, blocks(heads, HEADS)), part, positions, rope.cos_sin,
            heads, *x.stride()[:2], -1.0 if inverse else 1.0,
            vector_of(size, rope), HEADS, power_of_two(size),
        )  # fmt: skip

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
        store_entries(self.gpu, self.page_size, x, norm, rope, cache, None, batch, ratio)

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
        # FlashInfer serves `attend_projected`, and only DeepSeek-V4's layers call this directly.
        refuse({"attention over windows and compressed keys": self.planner is not None})
        options = format, scale, whole_values, sinks
        return latent_attention.absorbed(self.gpu, plain, rotary, keys, *options)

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
        if self.planner:
            flash.check(self.gpu, keys, format, up.heads, batch)
            absorbed = self.linear.grouped_linear(plain, up.keys)
            latents = flash.attend(self.planner, absorbed, rotary, keys.cache, scale, batch)
            return self.linear.grouped_linear(latents, up.values)

        def expands(tokens: int) -> bool:
            return dispatch.choose(self.gpu, "mla_prompt", tokens).kernel == "expanded"

        if keys.chosen is not None or not expands(batch.max_queries) or not batch.spans:
            mixed: Tensor = super().attend_projected(plain, rotary, up, keys, format, scale, batch)
            return mixed

        out, end = self.gpu.empty(*plain.shape[:2], up.values.rows, dtype=plain.dtype), 0
        for is_long, spans in groupby(batch.spans, lambda span: expands(span[1])):
            for cached, new in spans if is_long else [(0, sum(new for _, new in spans))]:
                rows, end = slice(end, end + new), end + new
                own = keys._replace(ranges=_aligned(some_tokens(keys.ranges, rows)))
                work = plain[rows], rotary[rows], up, own, format, scale
                if is_long:
                    out[rows] = latent_attention.expanded(self.gpu, *work, cached)
                else:
                    out[rows] = super().attend_projected(*work, batch)
        return out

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
        gpu, (ratio, width), groups = self.gpu, bias.shape, 2 if overlap else 1
        for x, target in zip((values, gates), state.flatten(0, 1).chunk(2, dim=1), strict=True):
            store_rows(gpu, x, target, batch.slots, adds=False)
        if (ranges := batch.memo.get(KeyRanges)) is None:
            ranges = batch.memo[KeyRanges] = self.key_ranges(batch)
        size, step = width // groups, 4096 // (groups * ratio)
        out = gpu.empty(len(values), size, dtype=values.dtype)
        gpu.launch(
            compressor.compress, (len(out), blocks(size, step)), state, bias,
            as_argument(ranges), out, size, ratio, groups, paging(ranges, state.shape[1]), step,
        )  # fmt: skip
        return out


def _aligned(ranges: KeyRanges) -> KeyRanges:
    """Copy the tensors that start off a border of 16 bytes, for which Triton would compile anew."""
    tensors = {name: each for name, each in vars(ranges).items() if isinstance(each, Tensor)}
    copies: dict[str, Any] = {name: x.clone() for name, x in tensors.items() if x.data_ptr() % 16}
    return replace(ranges, **copies)

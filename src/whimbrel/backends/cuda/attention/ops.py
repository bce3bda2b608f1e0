"""The KV cache's layout, and the choice of a kernel for each request."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from whimbrel.backends.cuda import dispatch
from whimbrel.backends.cuda.attention import flash, paged
from whimbrel.backends.cuda.attention.kernels import rope
from whimbrel.backends.cuda.flash_planner import Planner
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.pytorch.arrays import torch_type
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.attention import PLAIN, UNSCALED, AttentionOps, CacheScales, Rotary, Variant
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import FLOAT8


class CudaAttention(AttentionOps):
    def __init__(self, gpu: Gpu, page_size: int, planner: Planner | None) -> None:
        """With a `planner`, FlashInfer attends."""
        self.gpu, self.page_size, self.planner = gpu, page_size, planner

    def allocate_cache(self, spec: CacheSpec, pages: int) -> Tensor:
        """`[pages, 2, kv_heads, page_size, head_dim]`: one head's keys in a page lie together.

        FP8 is kept as bytes, since Triton knows no such type before sm_89.
        """
        *heads, width = spec.entry_shape
        entries = spec.page_entries(self.page_size)
        dtype = torch.uint8 if np.dtype(spec.dtype) == FLOAT8 else torch_type(spec.dtype)
        return self.gpu.empty(pages, *heads, entries, width, dtype=dtype)

    def rope_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotary: Rotary,
        cache: Tensor,
        batch: Batch,
        scales: CacheScales = UNSCALED,
    ) -> Tensor:
        (tokens, heads, dim), kv_heads, step = q.shape, k.shape[1], 8
        norms = rotary.query_norm, rotary.key_norm
        width = dim if rotary.cos_sin is None else rotary.cos_sin.shape[1]
        self.gpu.launch(
            rope.rope_store, (tokens, blocks(heads, step) + blocks(kv_heads, step)),
            q, k, v, cache, rotary.cos_sin, rotary.query_scales, batch.positions, batch.slots,
            *(norm.weight if norm else None for norm in norms),
            *(float(norm.eps) if norm else 0.0 for norm in norms),
            1 / scales.key, 1 / scales.value, q.stride(0), k.stride(0), v.stride(0),
            heads, kv_heads, dim, width, cache.shape[3], step, power_of_two(dim // 2), num_warps=2,
        )  # fmt: skip
        return q

    def attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Tensor:
        if self.planner:
            return flash.attention(self.planner, q, cache, batch, scale, variant)
        if self.gpu.deterministic:  # a decode is then a prompt of one token
            batch = replace(batch, decodes=0)
        out = self.gpu.empty(*q.shape, dtype=q.dtype)
        work = paged.Attention(q, cache, batch, float(scale * variant.scales.key), variant, out)
        if batch.decodes:
            paged.decode(self.gpu, work, range(batch.decodes), batch.decodes, 1)
        if rest := range(batch.decodes, len(batch.key_lengths)):
            self._prefill(work, rest)
        return out

    def _prefill(self, work: paged.Attention, requests: range) -> None:
        """Attend for the requests that are not decodes."""
        gpu, q, queries = self.gpu, work.q, work.batch.max_queries
        rule = choose_prompt_kernel(gpu, work)
        if rule.kernel == "decode":
            paged.decode(gpu, work, requests, len(q) - requests.start, queries)
        elif rule.kernel == "hopper_prefill":
            from whimbrel.backends.cuda.attention import hopper

            hopper.prefill(gpu, work)
        else:
            paged.prefill(gpu, work, rule.tile(gpu, work.padded_dim, q.itemsize))


def choose_prompt_kernel(gpu: Gpu, work: paged.Attention) -> dispatch.Rule:
    """The rule for the requests that are not decodes."""
    q, is_fp8 = work.q, work.cache.dtype == torch.uint8
    is_aligned = q.itemsize == 2 and q.data_ptr() % 16 == q.stride(0) % 8 == 0
    dims = (128,) if is_fp8 else (64, 128) if work.variant.scales.value == 1 else ()
    fits = is_aligned and q.shape[2] in dims and work.is_plain
    return dispatch.choose(gpu, "attention", work.batch.max_queries, specialised=fits)

"""Multi-head latent attention through FlashInfer, always in the absorbed form.

Its kernel takes no mask. So a tree is two passes, which are merged: one over the keys that all of
a request's tokens see, and one in which each token lists the rest of its branch, key by key.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from whimbrel.backends.cuda.flash_layout import Layout, as_int32, offsets
from whimbrel.backends.cuda.flash_planner import Kind, Planner, Shape, aligned, refuse
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.ops.attention import MASK_BITS
from whimbrel.ops.batch import Batch
from whimbrel.ops.mla import LatentFormat, Latents
from whimbrel.ops.tensor import Array

_PLAIN, _ROTARY = 512, 64
_TILE = 128  # the most rows, of tokens times heads, in one work item
_MOST_ITEMS = 16384  # in a plan; FlashInfer 0.6.3 would overrun its tables


def check(gpu: Gpu, keys: Latents, format: LatentFormat, heads: int, batch: Batch) -> None:
    """Refuse a layer, or a step, that FlashInfer cannot run."""
    tokens, sizes = len(batch.positions), (format.plain, format.rotary)
    items = tokens * power_of_two(heads) // _TILE + 2 * len(batch.key_lengths) + gpu.processors
    refuse(
        {
            "sparse attention": keys.chosen is not None,
            "an FP8 latent cache": format.is_fp8,
            f"latents other than {_PLAIN} + {_ROTARY}": sizes != (_PLAIN, _ROTARY),
            f"latent attention with over {_TILE} heads": heads > _TILE,
            f"{heads} latent heads at max_num_batched_tokens {tokens}": items > _MOST_ITEMS,
        }
    )


def attend(
    planner: Planner, plain: Tensor, rotary: Tensor, cache: Tensor, scale: float, batch: Batch
) -> Tensor:
    """Attend from absorbed queries `[tokens, heads, width]`, and return the shape of `plain`."""
    tokens, heads, _ = plain.shape
    if not tokens:
        return plain
    kind = _Latent(heads, cache.shape[1], plain.dtype, float(scale), "all")
    if batch.masks is not None:
        passes = replace(kind, keys="shared"), replace(kind, keys="own")
        (shared, shared_lse), (own, own_lse) = (
            _run(planner, each, plain, rotary, cache, batch) for each in passes
        )
        weights = ((shared_lse - own_lse) * math.log(2)).sigmoid_()[..., None]
        return torch.lerp(own.float(), shared.float(), weights).to(plain.dtype)
    if batch.max_queries > 1:
        # The causal kernel can miss a key if the border of a tile falls among one token's heads.
        kind = replace(kind, keys="causal", heads=power_of_two(heads))
        if spare := kind.heads - heads:
            plain, rotary = (pad(part, (0, 0, 0, spare)) for part in (plain, rotary))
    return _run(planner, kind, plain, rotary, cache, batch)[0][:, :heads]


def _run(
    planner: Planner, kind: "_Latent", plain: Tensor, rotary: Tensor, cache: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Returns the mixed latents, and the base-2 log of each softmax's sum."""
    values, angles = cache.view(-1, kind.entries, _PLAIN + _ROTARY).split([_PLAIN, _ROTARY], dim=2)

    def run(wrapper: Any, plain: Tensor, rotary: Tensor, out: Tensor, lse: Tensor) -> None:
        inputs = {"q_nope": plain, "q_pe": rotary, "ckv_cache": values, "kpe_cache": angles}
        wrapper.run(**inputs, out=out, lse=lse, return_lse=True)

    gpu, requests = planner.gpu, range(len(batch.key_lengths))
    results = gpu.empty(*plain.shape, dtype=plain.dtype), gpu.empty(*plain.shape[:2])
    planner.run(kind, batch, requests, run, aligned(plain), aligned(rotary), *results)
    return results


@dataclass(frozen=True)
class _Latent(Kind):
    """A kind of layer, and the keys that a pass attends to."""

    heads: int
    page: int  # of the cache
    dtype: torch.dtype
    scale: float
    keys: Literal["all", "causal", "shared", "own"]

    @property
    def entries(self) -> int:
        """The keys in a page, as FlashInfer sees the cache."""
        return 1 if self.keys == "own" else self.page

    @property
    def slot(self) -> str:
        return "a branch's own latents" if self.keys == "own" else "pages of latents"

    def wrapper_shape(self, shape: Shape) -> Shape:
        """Each wrapper keeps 8 MiB, so shapes share them, and empty requests fill them up."""
        if self.keys == "own":
            longest = max(shape.max_queries, MASK_BITS + 1) + MASK_BITS
            return Shape(power_of_two(shape.tokens), 0, 0, longest)
        return Shape(power_of_two(shape.requests), 0, 0, shape.max_keys)

    def new_wrapper(self, planner: Planner, shape: Shape | None) -> Any:
        new = planner.flashinfer.mla.BatchMLAPagedAttentionWrapper
        backend = "fa3" if planner.has_fa3 else "fa2"
        if not shape:
            return new(planner.workspace, backend=backend)
        requests, each = shape.requests, blocks(shape.max_keys, self.entries) + 1
        queries, starts, lengths = (
            planner.gpu.empty(requests + spare, dtype=torch.int32) for spare in (1, 1, 0)
        )
        pages = planner.buffer(self, requests * each, torch.int32)
        return new(
            planner.workspace, use_cuda_graph=True, qo_indptr=queries, kv_indptr=starts,
            kv_indices=pages, kv_len_arr=lengths, backend=backend,
        )  # fmt: skip

    def plan(self, wrapper: Any, shape: Shape | None, layout: Layout) -> None:
        queries, lengths = layout.queries, layout.key_lengths
        if self.keys in ("shared", "own"):
            keys, on_branch = layout.branches()
            lengths = layout.least(np.where(on_branch, layout.places[:, None], keys).min(axis=1))
        if self.keys == "own":
            own = on_branch & (keys >= layout.by_token(lengths)[:, None])
            counts = lengths = own.sum(axis=1)
            queries, pages = np.ones_like(counts), self._slots(layout, keys[own], counts)
        else:
            counts = -(-lengths // self.page)
            _, pages = layout.page_lists(counts)
        spare = 0, shape.requests - len(counts) if shape else 0
        queries, counts, lengths = (np.pad(each, spare) for each in (queries, counts, lengths))
        wrapper.plan(
            qo_indptr=as_int32(offsets(queries)), kv_indptr=as_int32(offsets(counts)),
            kv_indices=pages, kv_len_arr=as_int32(lengths), num_heads=self.heads,
            head_dim_ckv=_PLAIN, head_dim_kpe=_ROTARY, page_size=self.entries,
            causal=self.keys == "causal", sm_scale=self.scale,
            q_data_type=self.dtype, kv_data_type=self.dtype,
        )  # fmt: skip

    def _slots(self, layout: Layout, keys: Array, counts: Array) -> Tensor:
        """Where `keys` are stored, of which each token has so many in turn."""
        entries = layout.by_token(layout.page_starts).repeat(counts) + keys // self.page
        rows = layout.upload((keys % self.page).astype(np.int32))
        return layout.pages[layout.upload(entries)] * self.page + rows

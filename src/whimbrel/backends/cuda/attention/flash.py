"""Attention for prompts through FlashInfer, which has FlashAttention-3 on Hopper.

Requests of few queries stay on our kernel: it reads at the memory's limit, and can be recorded.
"""

from typing import Any

import torch
from torch import Tensor

from whimbrel.backends.cuda.attention.paged import Attention
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.core.errors import SettingsError
from whimbrel.ops.batch import Batch

_HEAD_DIMS = (64, 128, 256)

WORKSPACE = 2**28  # bytes


class FlashInferPrefill:
    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        if dtype == torch.float32:
            raise SettingsError("attention_backend flashinfer cannot run dtype float32")
        flashinfer = import_flashinfer()
        workspace = torch.zeros(WORKSPACE, dtype=torch.uint8, device=gpu.device)
        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
        self._batch: Batch | None = None
        self._layer: object = None

    @staticmethod
    def check(work: Attention) -> None:
        """Refuse what FlashInfer cannot run. Sizing the cache runs a step, so this is at start."""
        lacking = work.features
        if (dim := work.layer.dim) not in _HEAD_DIMS:
            lacking.append(f"heads of size {dim}")
        refuse(lacking)

    def __call__(self, gpu: Gpu, work: Attention) -> None:
        layer, first = (work.layer, work.scale), work.batch.decodes
        if work.batch is not self._batch or layer != self._layer:
            self._plan(work)
            self._batch, self._layer = work.batch, layer
        self._wrapper.run(work.q[first:], work.cache, out=work.out[first:])

    def _plan(self, work: Attention) -> None:
        """Once a step. FlashInfer plans on the host, so this waits for the step before."""
        batch, layer, first = work.batch, work.layer, work.batch.decodes
        queries, lengths = batch.query_starts[first:].cpu(), batch.key_lengths[first:].cpu()
        self._wrapper.plan(
            queries - first,
            *compact_page_tables(batch, layer.page, first),
            (lengths - 1) % layer.page + 1,
            layer.kv_heads * layer.group,
            layer.kv_heads,
            layer.dim,
            layer.page,
            causal=True,
            sm_scale=work.scale,
            q_data_type=work.q.dtype,
        )


def compact_page_tables(batch: Batch, page_size: int, first: int = 0) -> tuple[Tensor, Tensor]:
    """The page tables of the requests from `first` on, end to end as FlashInfer reads them.

    Returns int32 offsets `[requests + 1]` on the host, and int32 pages on the device.
    """
    starts, lengths = batch.page_starts[first:-1].cpu(), batch.key_lengths[first:].cpu()
    counts = (lengths + page_size - 1) // page_size
    offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)])
    entries = torch.arange(int(offsets[-1])) + (starts - offsets[:-1]).repeat_interleave(counts)
    return offsets, batch.pages[entries.to(batch.pages.device)]


def import_flashinfer() -> Any:
    try:
        import flashinfer
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"attention_backend flashinfer needs the package {error.name}: "
            'pip install "whimbrel[flashinfer]"'
        ) from error
    return flashinfer


def refuse(lacking: list[str]) -> None:
    if lacking:
        raise SettingsError(
            f"attention_backend flashinfer does not run {' or '.join(lacking)}: use triton"
        )

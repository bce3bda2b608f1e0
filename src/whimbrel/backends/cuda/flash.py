"""Attention for prompts through FlashInfer, which has FlashAttention-3 on Hopper.

Requests of few queries stay on our kernel: it reads at the memory's limit, and can be recorded.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from whimbrel.backends.cuda.attention import Attention
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.core.errors import SettingsError
from whimbrel.ops.batch import Batch
from whimbrel.ops.entries import LatentFormat
from whimbrel.ops.latent import Latents

_HEAD_DIMS = (64, 128, 256)
_WORKSPACE = 2**28  # bytes


class FlashInferPrefill:
    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        if dtype == torch.float32:
            raise SettingsError("attention_backend flashinfer cannot run dtype float32")
        flashinfer = _import_flashinfer()
        workspace = torch.zeros(_WORKSPACE, dtype=torch.uint8, device=gpu.device)
        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND")
        self._batch: Batch | None = None
        self._layer: object = None

    @staticmethod
    def check(work: Attention) -> None:
        """The engine runs a step to size its cache, so a model is refused as it starts."""
        lacking = work.features
        if (dim := work.layer.dim) not in _HEAD_DIMS:
            lacking.append(f"heads of size {dim}")
        _refuse(lacking)

    def __call__(self, gpu: Gpu, work: Attention) -> None:
        layer, first = (work.layer, work.scale), work.batch.decodes
        if work.batch is not self._batch or layer != self._layer:
            self._plan(work)
            self._batch, self._layer = work.batch, layer
        self._wrapper.run(work.q[first:], work.cache, out=work.out[first:])

    def _plan(self, work: Attention) -> None:
        """Once a step. FlashInfer plans on the host, so this waits for the step before."""
        batch, layer, first = work.batch, work.layer, work.batch.decodes
        queries, pages, lengths = (
            column[first:].cpu()
            for column in (batch.query_starts, batch.page_starts, batch.key_lengths)
        )
        self._wrapper.plan(
            queries - first,
            pages - pages[0],
            batch.pages[int(pages[0]) : int(pages[-1])],
            (lengths - 1) % layer.page + 1,
            layer.kv_heads * layer.group,
            layer.kv_heads,
            layer.dim,
            layer.page,
            causal=True,
            sm_scale=work.scale,
            q_data_type=work.q.dtype,
        )


class FlashInferLatent:
    """Absorbed attention for the steps that are not recorded."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._wrapper = gpu, None
        self._planned: Tensor | None = None  # the positions of that step's batch

    @staticmethod
    def check(keys: Sequence[Latents], format: LatentFormat) -> None:
        needs = {
            "sparse attention": any(each.chosen is not None for each in keys),
            "an FP8 latent cache": format.is_fp8,
            "latents other than 512 + 64": (format.plain, format.rotary) != (512, 64),
        }
        _refuse([feature for feature, needed in needs.items() if needed])

    def __call__(
        self, plain: Tensor, rotary: Tensor, cache: Tensor, scale: float, batch: Batch
    ) -> Tensor:
        (_, heads, width), page = plain.shape, cache.shape[1]
        wrapper: Any = self._wrapper
        if wrapper is None:
            workspace = torch.zeros(_WORKSPACE, dtype=torch.uint8, device=self._gpu.device)
            wrapper = self._wrapper = _import_flashinfer().mla.BatchMLAPagedAttentionWrapper(
                workspace
            )
        if batch.positions is not self._planned:
            tables = batch.query_starts, batch.page_starts, batch.pages, batch.key_lengths
            wrapper.plan(
                *tables, heads, width, rotary.shape[2], page, True, scale, plain.dtype, cache.dtype
            )
            self._planned = batch.positions
        mixed: Tensor = wrapper.run(plain, rotary, cache[..., :width], cache[..., width:])
        return mixed


def _import_flashinfer() -> Any:
    try:
        import flashinfer
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"attention_backend flashinfer needs the package {error.name}: "
            'pip install "whimbrel[flashinfer]"'
        ) from error
    return flashinfer


def _refuse(lacking: list[str]) -> None:
    if lacking:
        raise SettingsError(
            f"attention_backend flashinfer does not run {' or '.join(lacking)}: use triton"
        )

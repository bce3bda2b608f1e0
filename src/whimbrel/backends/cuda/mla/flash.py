"""Multi-head latent attention through FlashInfer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from whimbrel.backends.cuda.attention.flash import (
    WORKSPACE,
    compact_page_tables,
    import_flashinfer,
    refuse,
)
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.ops.batch import Batch
from whimbrel.ops.mla import LatentFormat, Latents


class FlashInferLatent:
    """Absorbed attention for the steps that are not recorded."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._planned: Tensor | None = None  # the positions of that step's batch

    @cached_property
    def _wrapper(self) -> Any:
        workspace = torch.zeros(WORKSPACE, dtype=torch.uint8, device=self._gpu.device)
        return import_flashinfer().mla.BatchMLAPagedAttentionWrapper(workspace)

    @staticmethod
    def check(keys: Sequence[Latents], format: LatentFormat) -> None:
        needs = {
            "sparse attention": any(each.chosen is not None for each in keys),
            "an FP8 latent cache": format.is_fp8,
            "latents other than 512 + 64": (format.plain, format.rotary) != (512, 64),
        }
        refuse([feature for feature, needed in needs.items() if needed])

    def __call__(
        self, plain: Tensor, rotary: Tensor, cache: Tensor, scale: float, batch: Batch
    ) -> Tensor:
        (_, heads, width), page = plain.shape, cache.shape[1]
        if batch.positions is not self._planned:
            offsets, pages = compact_page_tables(batch, page)
            tables = batch.query_starts, offsets.to(pages.device), pages, batch.key_lengths
            self._wrapper.plan(
                *tables, heads, width, rotary.shape[2], page, True, scale, plain.dtype, cache.dtype
            )
            self._planned = batch.positions
        mixed: Tensor = self._wrapper.run(plain, rotary, cache[..., :width], cache[..., width:])
        return mixed

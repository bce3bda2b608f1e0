"""Launches the kernel that stores latents and the indexer's keys."""

from dataclasses import replace

from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, power_of_two
from whimbrel.backends.cuda.kernels import entries
from whimbrel.ops.batch import Batch
from whimbrel.ops.indexer import IndexFormat
from whimbrel.ops.mla import LATENT_GROUP, PartialRope
from whimbrel.ops.norm import Norm

HEADS = 16
"""The heads that a block rotates."""


def store_entries(
    gpu: Gpu,
    page_size: int,
    x: Tensor,
    norm: Norm,
    rope: PartialRope,
    values: Tensor,
    scales: Tensor | None,
    batch: Batch,
    ratio: int,
    format: IndexFormat | None = None,
) -> None:
    """Norm, rotate and store `x` `[tokens, width]` as cache entries, one for `ratio` tokens.

    They are the indexer's keys if there is a `format`, and latents otherwise.
    """
    width = format.width if format else x.shape[1]
    block = width if format else max(power_of_two(width), LATENT_GROUP)
    gpu.launch(
        entries.store_entries, (len(x),), x, batch.positions, batch.slots, rope.cos_sin,
        norm.weight, norm.bias, values, scales, x.stride(0), len(norm.weight), float(norm.eps),
        *values.stride()[:2], *((0, 0) if scales is None else scales.stride()[:2]),
        vector_of(width, rope, format), norm.centered, ratio, page_size, block,
        num_warps=max(block // 256, 1), enable_fp_fusion=False,
    )  # fmt: skip


def vector_of(width: int, rope: PartialRope, format: IndexFormat | None = None) -> entries.Vector:
    """The layout of a vector of `width` values, as the kernels are compiled for it."""
    size = rope.cos_sin.shape[1]
    plain = entries.Vector(width, 0 if rope.leading else width - size, size, rope.interleaved)
    return replace(plain, encoding=format.encoding, hadamard=format.hadamard) if format else plain

"""Sorts rows by the matrix of a stack that they are multiplied by."""

import torch
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.moe.kernels import routing


def group_by_expert(gpu: Gpu, ids: Tensor, experts: int, tokens: int) -> tuple[Tensor, Tensor]:
    """A table `[tiles, 3]` of tiles of so many `tokens`, and the pairs in their sorted order."""
    pairs = ids.numel()
    table = gpu.empty(pairs // tokens + experts, 3, dtype=torch.int32)
    order = gpu.empty(pairs, dtype=torch.int32)
    # The block changes at a power of two of pairs for each expert, as tiles do.
    is_few = pairs <= experts << max((1024 // experts).bit_length() - 1, 0)
    gpu.launch(
        routing.group_by_expert, (experts,), ids, order, table, pairs, len(table), tokens,
        256 if is_few else 4096, num_warps=8,
    )  # fmt: skip
    return table, order


def compact_tiles(gpu: Gpu, table: Tensor) -> Tensor:
    """The same tiles with the empty ones last, for blocks that each take a fixed share of them."""
    out = torch.empty_like(table)
    gpu.launch(routing.compact_tiles, (1,), table, out, len(table), 1024, num_warps=8)
    return out

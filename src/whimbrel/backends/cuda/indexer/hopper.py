"""Launches Hopper's kernel for the indexer's logits."""

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from whimbrel.backends.cuda.gpu import Gpu, blocks
from whimbrel.backends.cuda.indexer.kernels.hopper_indexer import KEYS, hopper_index_logits
from whimbrel.backends.cuda.key_ranges import as_argument, paging
from whimbrel.backends.cuda.tuning import Tile
from whimbrel.ops.indexer import Columns
from whimbrel.ops.mla import KeyRanges


def index_logits(
    gpu: Gpu,
    queries: Tensor,
    weights: Tensor,
    values: Tensor,
    scales: Tensor,
    ranges: KeyRanges,
    columns: Columns,
    out: Tensor,
    tile: Tile,
) -> None:
    (tokens, heads), (_, rows, size) = weights.shape, values.shape
    is_fp4 = size < queries.shape[2]
    layout = NVMMASharedLayout(swizzle_byte_width=size, element_bitwidth=8, rank=3)
    keys = TensorDescriptor.from_tensor(
        values.view(torch.float8_e4m3fn), [1, KEYS.value, size], layout
    )
    tiles, splits = blocks(tokens, tile.tokens), tile.splits
    gpu.launch(
        hopper_index_logits, (tiles, splits), queries, weights, keys, scales, as_argument(ranges),
        out, tokens, heads, scales.stride()[:1], out.stride(0), splits,
        is_fp4, paging(ranges, rows), columns.relative,
        tile.tokens, tile.columns // tile.tokens, tile.stages, num_warps=4, maxnreg=128,
    )  # fmt: skip

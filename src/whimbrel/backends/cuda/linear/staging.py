"""Lays out the inputs of a GEMM on Hopper."""

import torch
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.linear.kernels import staging
from whimbrel.backends.cuda.packing import PANEL

_TALL = 128  # tokens of the tile that long prompts get


def stage_inputs(
    gpu: Gpu,
    x: Tensor,
    fp8: bool,
    height: int = 1,
    table: Tensor | None = None,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The rows of `x` as the GEMM reads them, and their scales if they are rounded to `fp8`.

    A `table` from `group_by_expert` has tiles of `height` tokens.
    """
    x_scales = None
    if fp8 and order is not None and height >= _TALL:
        # Each row is read for several experts, and L2 can hold many more of them once rounded.
        x, x_scales = stage_inputs(gpu, x, fp8)
    rows, columns = len(x) if table is None else len(table) * height, x.shape[1]
    width = blocks(columns, PANEL) * PANEL
    out = gpu.empty(rows, width, dtype=torch.uint8 if fp8 else x.dtype)
    scales, block = gpu.empty(rows) if fp8 else None, power_of_two(width)
    share = 1 if order is None else len(order) // len(x)
    together = min(max(8192 // block, 1), height)
    gpu.launch(
        staging.stage_inputs, (rows // together,), x, x_scales, out, scales, table, order, columns,
        width, x.stride(0), share, height, together, block,
        num_warps=min(max(together * block * x.itemsize // 2048, 1), 16),
    )  # fmt: skip
    return out, scales

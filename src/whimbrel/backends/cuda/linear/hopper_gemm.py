"""Launches Hopper's GEMM."""

import torch
from torch import Tensor

from whimbrel.backends.cuda import tuning
from whimbrel.backends.cuda.gpu import Gpu, blocks
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.linear.kernels.hopper_gemm import HALF, Gemm, hopper_gemm
from whimbrel.backends.cuda.linear.rotation import rotate_tiles
from whimbrel.backends.cuda.linear.staging import stage_inputs
from whimbrel.backends.cuda.moe.grouping import compact_tiles
from whimbrel.backends.cuda.packing import Matrix
from whimbrel.backends.cuda.tma import describe
from whimbrel.backends.cuda.tuning import Tile


def linear(
    gpu: Gpu, x: Tensor, weight: Matrix, out: Tensor, tile: Tile, epilogue: Epilogue
) -> None:
    """`[tokens, columns]` → `out` `[tokens, rows]`, with half the rows for a gated matrix."""
    inputs = stage_inputs(gpu, x, fp8=True) if tile.fp8_inputs else (x, None)
    _multiply(gpu, *inputs, weight, out, tile, epilogue)


def experts(
    gpu: Gpu,
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    terms: Tensor,
    tile: Tile,
    first: Epilogue,
    groups: tuple[Tensor, Tensor],
) -> None:
    """`[tokens, hidden]` → `terms` `[pairs, hidden]`. `groups` come from `group_by_expert`."""
    table, order = groups
    if tile.warps > 4:  # two consumers, whose blocks are persistent
        table = compact_tiles(gpu, table)
    inner = gpu.empty(len(table) * tile.tokens, down.columns, dtype=x.dtype)
    inputs = _in_tiles(gpu, x, gate_up, tile, table, order)
    _multiply(gpu, *inputs, gate_up, inner, tile, first, table)
    inputs = _in_tiles(gpu, inner, down, tile, table)
    _multiply(gpu, *inputs, down, terms, tile, Epilogue(), table, order)


def _in_tiles(
    gpu: Gpu, x: Tensor, weight: Matrix, tile: Tile, table: Tensor, order: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The inputs of a stack, as its GEMM reads them. Without `order`, `x` is in tiles already."""
    if weight.input_scales is not None:
        return rotate_tiles(gpu, x, weight.input_scales, tile.tokens, table, order), None
    if order is None and not tile.fp8_inputs:
        return x, None
    return stage_inputs(gpu, x, tile.fp8_inputs, tile.tokens, table, order)


def _multiply(
    gpu: Gpu,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Matrix,
    out: Tensor,
    tile: Tile,
    epilogue: Epilogue,
    table: Tensor | None = None,
    order: Tensor | None = None,
) -> None:
    consumers, steps = tile.warps // 4, blocks(weight.width, tile.columns)
    row_blocks, resident = blocks(weight.rows, tile.rows), tuning.hopper_blocks(gpu, weight, tile)
    tiles = row_blocks * (blocks(len(out), tile.tokens) if table is None else len(table))
    split_tiles = tiles % resident if tile.splits > 1 else 0
    jobs = tiles + split_tiles * (tile.splits - 1)
    # Some of the experts' tiles are empty, so the GPU schedules small ones more evenly.
    grid = jobs if table is not None and consumers == 1 else min(jobs, resident)
    partials = gpu.empty(split_tiles * tile.splits, tile.tokens, tile.rows)

    values, by_rows = weight.values.flatten(0, 1), tile.fp8_inputs and weight.has_row_scales
    if tile.fp8_inputs:
        x, values = x.view(torch.float8_e4m3fn), values.view(torch.float8_e4m3fn)
    width = tile.columns * values.shape[1] // weight.width
    factors = (
        describe(part.flatten(0, 1), tile.columns // weight.group, HALF.value)
        if part is not None and not by_rows
        else None
        for part in (weight.scales, weight.offsets)
    )
    scale_stride = 0 if weight.scales is None else weight.scales.stride(0)
    gpu.launch(
        hopper_gemm, (grid,), describe(x, tile.tokens, tile.columns, swizzled=True),
        describe(values, HALF.value, width, swizzled=width * values.itemsize > 64), *factors,
        x_scales, weight.scales if by_rows else None, weight.bias, out, partials, gpu.counters,
        table, order, jobs, split_tiles, tile.splits, steps, row_blocks, len(out), weight.rows,
        scale_stride, Gemm(weight.format, tile.tokens, consumers, tile.stages, epilogue),
        num_warps=4, maxnreg=168 if consumers == 2 else 128,
    )  # fmt: skip

"""Launches Hopper's GEMV for quantised weights, and its skinny GEMM for dense ones."""

from torch import Tensor

from whimbrel.backends.cuda import tuning
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.linear.head_start_rules import head_start
from whimbrel.backends.cuda.linear.kernels.hopper_gemv import PIECES, ROWS, Gemv, hopper_gemv
from whimbrel.backends.cuda.linear.kernels.hopper_skinny_gemm import hopper_skinny_gemm
from whimbrel.backends.cuda.linear.routes import Routes
from whimbrel.backends.cuda.packing import Matrix
from whimbrel.backends.cuda.tuning import Tile


def multiply_skinny(
    gpu: Gpu, x: Tensor, weight: Matrix, out: Tensor, tile: Tile, epilogue: Epilogue
) -> None:
    """`[tokens, columns]` → `out` `[tokens, rows]`, for dense weights and one tile of tokens."""
    gpu.launch(
        hopper_skinny_gemm, (blocks(weight.rows, ROWS.value),),
        x, weight.values, weight.bias, out, len(x), weight.rows, weight.columns, x.stride(0),
        epilogue, tile.tokens, tile.columns, head_start(gpu, weight, tile, epilogue),
        num_warps=tile.warps, maxnreg=128,
    )  # fmt: skip


def multiply(
    gpu: Gpu,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    tile: Tile,
    epilogue: Epilogue,
    routes: Routes,
) -> None:
    """`[tokens, columns]` → `out` `[tokens, rows]`, with half the rows for a gated matrix."""
    share, terms = routes.pairs_per_row(x, out)
    piece, slots = tile.columns // (tile.warps * PIECES.value), power_of_two(terms)
    warps = min(tile.warps, tuning.MOST_GEMV_WARPS // slots)
    once = warps * PIECES.value * piece >= weight.width
    head = head_start(gpu, weight, tile, epilogue)
    sizes = weight.group, piece, warps, once, share, terms
    gpu.launch(
        hopper_gemv, (blocks(weight.rows, ROWS.value), len(out)),
        x, weight.values, weight.scales, weight.bias, out, *routes,
        weight.rows, weight.columns, weight.width, x.stride(0),
        routes.shared_stride, Gemv(weight.format, *sizes, epilogue, head),
        num_warps=slots * warps, maxnreg=tuning.gemv_registers(weight, once),
    )  # fmt: skip

"""Launches the GEMV for dense weights."""

from torch import Tensor

from whimbrel.backends.cuda import tuning
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.linear.head_start_rules import head_start
from whimbrel.backends.cuda.linear.kernels.products import DenseGemv, gemv
from whimbrel.backends.cuda.linear.routes import Routes
from whimbrel.backends.cuda.packing import Matrix
from whimbrel.backends.cuda.tuning import Tile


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
    slots = power_of_two(terms)
    step = min(tile.columns // slots, max(power_of_two(weight.columns), 8))
    steps = blocks(weight.columns, step)
    head = head_start(gpu, weight, tile, epilogue, min(steps, tuning.held_steps(tile)))
    sizes = tile.rows, step, steps, share, terms, slots
    gpu.launch(
        gemv, (blocks(weight.rows, tile.rows), len(out)),
        x, weight.values, weight.bias, out, *routes,
        weight.rows, weight.columns, x.stride(0), routes.shared_stride,
        DenseGemv(*sizes, epilogue, head), num_warps=tile.warps,
    )  # fmt: skip

"""Launches the GEMV for dense weights."""

from torch import Tensor

from whimbrel.backends.cuda import tuning
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.linear.head_starts import head_start
from whimbrel.backends.cuda.linear.kernels.products import Gemv, gemv
from whimbrel.backends.cuda.packing import Matrix
from whimbrel.backends.cuda.tuning import Tile


def multiply(
    gpu: Gpu,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    tile: Tile,
    epilogue: Epilogue,
    experts: Tensor | None = None,
    gains: Tensor | None = None,
    shared: Tensor | None = None,
) -> None:
    """`[tokens, columns]` → `out` `[tokens, rows]`, with half the rows for a gated matrix.

    With `experts` `[tokens, top_k]`, `x` has a row for each token or for each pair, and `out` one
    for each pair. With their `gains` too, a token's terms are summed, and added to `shared`. That
    launch must follow one without `gains`, which has waited for `experts`.
    """
    pairs = len(x) if experts is None else experts.numel()
    terms = pairs // len(out)
    slots = power_of_two(terms)
    step = min(tile.columns // slots, max(power_of_two(weight.columns), 8))
    steps = blocks(weight.columns, step)
    head = head_start(gpu, weight, tile, epilogue, min(steps, tuning.held_steps(tile)))
    sizes = tile.rows, step, steps, pairs // len(x), terms, slots
    gpu.launch(
        gemv, (blocks(weight.rows, tile.rows), len(out)),
        x, weight.values, weight.bias, out, experts, gains, shared,
        weight.rows, weight.columns, x.stride(0), 0 if shared is None else shared.stride(0),
        Gemv(*sizes, epilogue, head), num_warps=tile.warps,
    )  # fmt: skip

"""Launches the kernel that scales and rotates the inputs of a calibrated matrix."""

from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks
from whimbrel.backends.cuda.linear.kernels.rotation import rotate_inputs
from whimbrel.backends.cuda.tensor import PIECE
from whimbrel.ops.deferred import ROTATED_BLOCK


def rotate(
    gpu: Gpu, x: Tensor, scales: Tensor, experts: Tensor | None = None, share: int = 1
) -> Tensor:
    """Row `m` of the result is `x[m // share]`, with `scales[experts[m]]` or `scales[0]`."""
    return _launch(gpu, x, scales, len(x) * share, (experts, None, None), share, 1)


def rotate_tiles(
    gpu: Gpu, x: Tensor, scales: Tensor, tokens: int, table: Tensor, order: Tensor | None = None
) -> Tensor:
    """The same, into the tiles of so many `tokens` that `group_by_expert` has made.

    Without its `order`, `x` is in those tiles already. Rows that are not in use stay unwritten.
    """
    share = 1 if order is None else len(order) // len(x)
    return _launch(gpu, x, scales, len(table) * tokens, (None, table, order), share, tokens)


def _launch(
    gpu: Gpu,
    x: Tensor,
    scales: Tensor,
    rows: int,
    routes: tuple[Tensor | None, ...],
    share: int,
    tile: int,
) -> Tensor:
    out = gpu.empty(rows, x.shape[1], dtype=x.dtype)
    gpu.launch(
        rotate_inputs, (blocks(out.numel(), PIECE),), x, scales, out, *routes, rows, x.stride(0),
        x.shape[1], share, tile, PIECE // ROTATED_BLOCK,
    )  # fmt: skip
    return out

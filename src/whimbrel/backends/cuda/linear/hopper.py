"""Launches Hopper's one-token GEMVs for quantised weights."""

from torch import Tensor

from whimbrel.backends.cuda import tuning
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.linear.kernels.hopper_fp8 import hopper_fp8_gemv
from whimbrel.backends.cuda.linear.kernels.hopper_int4 import PIECES, ROWS, hopper_int4_gemv
from whimbrel.backends.cuda.packing import Matrix


def int4_gemv(gpu: Gpu, x: Tensor, weight: Matrix, out: Tensor, epilogue: Epilogue) -> None:
    piece = min(weight.group, 64)
    warps = blocks(weight.width, PIECES.value * piece)  # that would take a row in one step
    gpu.launch(
        hopper_int4_gemv, (blocks(weight.rows, ROWS.value),),
        x, weight.values, weight.scales, weight.bias, out,
        weight.rows, weight.columns, weight.width, weight.group, piece, epilogue, warps <= 8,
        tuning.l2_prefetch(gpu, weight, epilogue),
        num_warps=min(power_of_two(warps), 8), maxnreg=80 if warps <= 8 else 128,
    )  # fmt: skip


def fp8_gemv(
    gpu: Gpu,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    tile: tuning.Tile,
    epilogue: Epilogue,
    experts: Tensor | None,
    share: int,
) -> None:
    gpu.launch(
        hopper_fp8_gemv, (blocks(weight.rows, tile.rows), len(out)),
        x, weight.values, weight.scales, weight.bias, out, experts,
        weight.rows, weight.columns, weight.width, x.stride(0), weight.group, share, epilogue,
        tile.rows, weight.width <= tile.columns, num_warps=tile.warps,
    )  # fmt: skip

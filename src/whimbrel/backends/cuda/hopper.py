"""Launches the kernels that only Hopper cards run."""

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from whimbrel.backends.cuda import attention, tuning
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.kernels.hopper_attention import PAGE, SPAN, hopper_prefill
from whimbrel.backends.cuda.kernels.hopper_fp8 import hopper_fp8_gemv
from whimbrel.backends.cuda.kernels.hopper_indexer import KEYS, hopper_index_logits
from whimbrel.backends.cuda.kernels.hopper_int4 import PIECES, ROWS, hopper_int4_gemv
from whimbrel.backends.cuda.key_ranges import as_argument, paging
from whimbrel.backends.cuda.packing import Matrix
from whimbrel.ops.latent import Columns, KeyRanges

_LAYOUT = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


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
    epilogue: Epilogue,
    experts: Tensor | None,
    share: int,
) -> None:
    tile = tuning.fp8_gemv_tile(weight)
    gpu.launch(
        hopper_fp8_gemv, (blocks(weight.rows, tile.rows), len(out)),
        x, weight.values, weight.scales, weight.bias, out, experts,
        weight.rows, weight.columns, weight.width, x.stride(0), weight.group, share, epilogue,
        tile.rows, weight.width <= tile.columns, num_warps=tile.warps,
    )  # fmt: skip


def prefill(gpu: Gpu, work: attention.Attention) -> None:
    q, cache, batch = work.q, work.cache, work.batch
    (tokens, heads, dim), requests = q.shape, len(batch.key_lengths)
    fits = q.itemsize == 2 and dim in (64, 128) and q.data_ptr() % 16 == q.stride(0) % 8 == 0
    # A few queries fill the base kernel's tiles better, since those span several heads.
    if not fits or work.features or batch.max_queries < PAGE.value:
        attention.prefill(gpu, work)
        return
    sources = (
        TensorDescriptor.from_tensor(rows, [PAGE.value, dim], _LAYOUT)
        for rows in (q.view(tokens, heads * dim), cache.view(-1, dim))
    )
    tiles = heads * ((tokens - batch.decodes) // SPAN.value + requests - batch.decodes)
    gpu.launch(
        hopper_prefill, (min(tiles, gpu.processors),), *sources, work.out,
        batch.query_starts, batch.key_lengths, batch.page_starts, batch.pages,
        batch.decodes, requests, tiles, work.scale, heads, cache.shape[2], num_warps=4, maxnreg=168,
    )  # fmt: skip


def index_logits(
    gpu: Gpu,
    queries: Tensor,
    weights: Tensor,
    values: Tensor,
    scales: Tensor,
    ranges: KeyRanges,
    columns: Columns,
    out: Tensor,
    run: int,
) -> bool:
    """Whether the keys lie as this kernel needs them, so that it has been launched."""
    (tokens, heads), (_, rows, size) = weights.shape, values.shape
    aligned = not any(each % 16 for each in (values.data_ptr(), *values.stride()[:2]))
    if (
        not aligned
        or size < 32
        or scales.stride(1) != 1
        or (ranges.tables is not None and rows < KEYS.value)
    ):
        return False
    tile, is_fp4 = tuning.hopper_index_tile(heads, run), size < queries.shape[2]
    layout = NVMMASharedLayout(swizzle_byte_width=size, element_bitwidth=8, rank=3)
    keys = TensorDescriptor.from_tensor(
        values.view(torch.float8_e4m3fn), [1, KEYS.value, size], layout
    )
    tiles = blocks(tokens, tile.tokens)
    splits = max(min(tuning.hopper_index_splits(gpu, tiles, run), columns.count // 512), 1)
    gpu.launch(
        hopper_index_logits, (tiles, splits), queries, weights, keys, scales, as_argument(ranges),
        out, tokens, heads, scales.stride()[:1], out.stride(0), splits,
        is_fp4, paging(ranges, rows), columns.relative,
        tile.tokens, tile.columns // tile.tokens, tile.stages, num_warps=4, maxnreg=128,
    )  # fmt: skip
    return True

"""Chooses how to multiply by a matrix, or by the experts that tokens were routed to."""

import torch
from torch import Tensor

from whimbrel.backends.cuda import rowwise, tuning
from whimbrel.backends.cuda.gpu import Gpu, blocks
from whimbrel.backends.cuda.kernels import products, routing, weights
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.kernels.pdl import L2Prefetch
from whimbrel.backends.cuda.packing import PANEL, Matrix
from whimbrel.ops.params import Activation

_VECTOR_TOKENS = 2  # so few tokens seldom share an expert


def linear(gpu: Gpu, x: Tensor, weight: Matrix, activation: Activation | None = None) -> Tensor:
    """With an activation, the matrix is gated."""
    x, weight = rowwise.reorder(gpu, x, weight.input_order), weight.paired(x.dtype)
    if len(x) <= tuning.own_kernel_limit(weight) or _hopper_tile(gpu, x, weight):
        out = gpu.empty(len(x), weight.rows // (2 if activation else 1), dtype=x.dtype)
        return _multiply(gpu, x, weight, out, Epilogue(activation))
    bias = None if weight.bias is None else weight.bias[0].to(x.dtype)
    dense = weight.values[0] if weight.format == "dense" else expand(gpu, weight, x.dtype)
    y = torch.nn.functional.linear(x, dense, bias)
    if activation is None:
        return y
    gate, up = y.chunk(2, dim=1)
    return rowwise.gate(gpu, gate, up, activation)


def logits(gpu: Gpu, x: Tensor, weight: Matrix, scale: float, soft_cap: float | None) -> Tensor:
    x, out = rowwise.reorder(gpu, x, weight.input_order), gpu.empty(len(x), weight.rows)
    return _multiply(gpu, x, weight, out, Epilogue(None, float(scale), soft_cap or None))


def expand(
    gpu: Gpu, weight: Matrix, dtype: torch.dtype, ids: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """The weights as floats: all of them, or rows `ids` times `scale`. Columns stay as stored."""
    count, height = (weight.rows, 32) if ids is None else (len(ids), 4)
    step = 2 * PANEL if weight.width % (2 * PANEL) == 0 else PANEL
    out = gpu.empty(count, weight.columns, dtype=dtype)
    gpu.launch(
        weights.expand_rows, (blocks(count, height) * blocks(weight.width, step),),
        weight.values, weight.scales, weight.offsets, ids, out,
        count, weight.rows, weight.columns, weight.width, float(scale),
        weight.format, weight.group, height, step,
    )  # fmt: skip
    return out


def expert_terms(
    gpu: Gpu, x: Tensor, gate_up: Matrix, down: Matrix, ids: Tensor, activation: Activation
) -> Tensor:
    """`[tokens, hidden]` → `[tokens · top_k, hidden]`: what each chosen expert returns."""
    gate_up, down, gated = gate_up.paired(x.dtype), down.paired(x.dtype), Epilogue(activation)
    pairs, top_k, count = ids.numel(), ids.shape[1], down.experts
    terms = gpu.empty(pairs, down.rows, dtype=x.dtype)
    if not pairs:
        return terms
    if tile := tuning.hopper_expert_tile(gpu, gate_up, down, pairs, x.itemsize):
        from whimbrel.backends.cuda import hopper_gemm

        groups = _group_by_expert(gpu, ids, count, tile.tokens)
        hopper_gemm.experts(gpu, x, gate_up, down, terms, tile, gated, groups)
        return terms

    inner = gpu.empty(pairs, down.columns, dtype=x.dtype)
    by_vector = _has_gemv(gpu, x, gate_up) and _has_gemv(gpu, inner, down)
    if len(x) <= _VECTOR_TOKENS and by_vector:
        _gemv(gpu, x, gate_up, inner, gated, experts=ids, share=top_k)
        _gemv(gpu, inner, down, terms, Epilogue(), experts=ids)
        return terms
    first, second = (
        tuning.gemm_tile(gpu, weight, blocks(pairs, count), x.itemsize, routed=True)
        for weight in (gate_up, down)
    )
    groups = _group_by_expert(gpu, ids, count, first.tokens)
    x = rowwise.reorder(gpu, x, gate_up.input_order, ids, top_k)
    _gemm(gpu, x, gate_up, inner, first, gated, groups, share=pairs // len(x))
    inner = rowwise.reorder(gpu, inner, down.input_order, ids)
    _gemm(gpu, inner, down, terms, second, Epilogue(), groups)
    return terms


def _group_by_expert(gpu: Gpu, ids: Tensor, experts: int, tokens: int) -> tuple[Tensor, Tensor]:
    """A table `[tiles, 3]` of tiles of so many `tokens`, and the pairs in their sorted order."""
    pairs = ids.numel()
    table = gpu.empty(pairs // tokens + experts, 3, dtype=torch.int32)
    order = gpu.empty(pairs, dtype=torch.int32)
    gpu.launch(
        routing.group_by_expert, (experts,), ids, order, table, pairs, len(table), tokens,
        256 if pairs <= 1024 else 4096, num_warps=8,
    )  # fmt: skip
    return table, order


def rounds_inputs(gpu: Gpu, x: Tensor, weight: Matrix) -> bool:
    """Whether a product with `weight` rounds this `x` to FP8."""
    tile = _hopper_tile(gpu, x, weight)
    return tile is not None and tile.fp8_inputs


def _is_aligned(x: Tensor) -> bool:
    """Whether each row starts on a border of 16 bytes, as Hopper's kernels need."""
    return x.data_ptr() % 16 == x.stride(0) * x.itemsize % 16 == 0


def _hopper_tile(gpu: Gpu, x: Tensor, weight: Matrix) -> tuning.Tile | None:
    return tuning.hopper_tile(gpu, weight, len(x), x.itemsize) if _is_aligned(x) else None


def _has_gemv(gpu: Gpu, x: Tensor, weight: Matrix) -> bool:
    on_hopper = (gpu.sm, x.itemsize, weight.columns % 8) == (90, 2, 0) and _is_aligned(x)
    return weight.format == "dense" or (weight.format == "fp8" and on_hopper)


def _multiply(gpu: Gpu, x: Tensor, weight: Matrix, out: Tensor, epilogue: Epilogue) -> Tensor:
    if len(x) == 1 and _has_gemv(gpu, x, weight):
        _gemv(gpu, x, weight, out, epilogue)
    elif len(x) == 1 and gpu.sm == 90 and weight.is_paired:
        from whimbrel.backends.cuda import hopper

        hopper.int4_gemv(gpu, x, weight, out, epilogue)
    elif tile := _hopper_tile(gpu, x, weight):
        from whimbrel.backends.cuda import hopper_gemm

        hopper_gemm.linear(gpu, x, weight, out, tile, epilogue)
    elif len(x):
        tile = tuning.gemm_tile(gpu, weight, len(x), x.itemsize, routed=False)
        _gemm(gpu, x, weight, out, tile, epilogue)
    return out


def _gemv(
    gpu: Gpu,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    epilogue: Epilogue,
    experts: Tensor | None = None,
    share: int = 1,
) -> None:
    if weight.format == "fp8":
        from whimbrel.backends.cuda import hopper

        hopper.fp8_gemv(gpu, x, weight, out, epilogue, experts, share)
        return
    tile = tuning.gemv_tile(weight)
    prefetch = tuning.l2_prefetch(gpu, weight, epilogue) if experts is None else L2Prefetch()
    gpu.launch(
        products.gemv, (blocks(weight.rows, tile.rows), len(out)),
        x, weight.values, weight.bias, out, experts,
        weight.rows, weight.columns, x.stride(0),
        share, epilogue, tile.rows, tile.columns, prefetch, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip


def _gemm(
    gpu: Gpu,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    tile: tuning.Tile,
    epilogue: Epilogue,
    groups: tuple[Tensor, Tensor] | None = None,
    share: int = 1,
) -> None:
    token_tiles = len(groups[0]) if groups else blocks(len(x), tile.tokens)
    count = token_tiles * blocks(weight.rows, tile.rows) * tile.splits
    partials = gpu.empty(count if tile.splits > 1 else 0, tile.tokens, tile.rows)
    even = weight.columns % tile.columns == 0
    gpu.launch(
        products.gemm, (count,),
        x, weight.values, weight.scales, weight.offsets, weight.bias, out, partials, gpu.counters,
        *(groups or (None, None)),
        len(x), weight.rows, weight.columns, weight.width, x.stride(0),
        tile.splits, weight.format, weight.group, share, epilogue,
        tile.tokens, tile.rows, tile.columns, even, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip

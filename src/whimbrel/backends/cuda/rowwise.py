"""Launches the kernels that treat each token on its own."""

import torch
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels import routing, rowwise
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.ops.batch import Batch
from whimbrel.ops.params import Activation, CacheScales, Norm, Rotary, Routing

_BLOCK = 1024


def rms_norm(gpu: Gpu, x: Tensor, residual: Tensor | None, norm: Norm, scale: float) -> Tensor:
    out, width = gpu.empty(*x.shape, dtype=x.dtype), norm.weight.shape[-1]
    if norm.weight.numel() != x.shape[1]:
        raise ValueError(f"a norm of {norm.weight.numel()} weights for rows of {x.shape[1]}")
    block = max(power_of_two(width), 32)
    gpu.launch(
        rowwise.rms_norm, (len(x), x.shape[1] // width), x, residual, norm.weight, norm.bias, out,
        x.stride(0), 0 if residual is None else residual.stride(0), width,
        float(norm.eps), float(scale), norm.centered, block,
        num_warps=min(max(block // 256, 1), 8),
    )  # fmt: skip
    return out


def gate(gpu: Gpu, gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    out, grid = _pieces(gpu, len(gates), gates, 2 * _BLOCK)
    sizes = gates.stride(0), ups.stride(0), gates.shape[1]
    gpu.launch(rowwise.gate, grid, gates, ups, out, *sizes, Epilogue(activation), 2 * _BLOCK)
    return out


def gelu(gpu: Gpu, x: Tensor) -> Tensor:
    out, grid = _pieces(gpu, len(x), x)
    gpu.launch(rowwise.gelu, grid, x, out, x.stride(0), x.shape[1], _BLOCK)
    return out


def scale_rows(gpu: Gpu, x: Tensor, factors: Tensor) -> Tensor:
    out, grid = _pieces(gpu, len(x), x)
    sizes = x.stride(0), factors.stride(0), x.shape[1]
    gpu.launch(rowwise.scale_rows, grid, x, factors, out, *sizes, _BLOCK)
    return out


def take_rows(gpu: Gpu, x: Tensor, rows: Tensor) -> Tensor:
    out, grid = _pieces(gpu, len(rows), x)
    gpu.launch(rowwise.take_rows, grid, x, rows, out, x.stride(0), x.shape[1], _BLOCK)
    return out


def put_rows(gpu: Gpu, x: Tensor, target: Tensor, rows: Tensor | None, *, adds: bool) -> None:
    grid, sizes = (
        (len(x) * blocks(x.shape[1], _BLOCK),),
        (x.stride(0), target.stride(0), x.shape[1]),
    )
    gpu.launch(rowwise.put_rows, grid, x, rows, target, *sizes, adds, _BLOCK)


def reorder(
    gpu: Gpu, x: Tensor, orders: Tensor | None, experts: Tensor | None = None, share: int = 1
) -> Tensor:
    """The columns of `x` as weights with these input orders take them, `share` times a row."""
    if orders is None:
        return x
    out, grid = _pieces(gpu, len(x) * share, x)
    sizes = x.stride(0), x.shape[1]
    gpu.launch(rowwise.reorder, grid, x, orders, experts, out, *sizes, share, _BLOCK)
    return out


def _pieces(gpu: Gpu, rows: int, like: Tensor, size: int = _BLOCK) -> tuple[Tensor, tuple[int]]:
    """An output of `rows` rows, and the grid that cuts it into pieces of `size` columns."""
    return gpu.empty(rows, like.shape[1], dtype=like.dtype), (rows * blocks(like.shape[1], size),)


def rope_store(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotary: Rotary,
    cache: Tensor,
    batch: Batch,
    scales: CacheScales,
) -> None:
    (tokens, heads, dim), kv_heads, step = q.shape, k.shape[1], 8
    norms = rotary.query_norm, rotary.key_norm
    gpu.launch(
        rowwise.rope_store, (tokens, blocks(heads, step) + blocks(kv_heads, step)),
        q, k, v, cache, rotary.cos_sin, rotary.query_scales, batch.positions, batch.slots,
        *(norm.weight if norm else None for norm in norms),
        *(float(norm.eps) if norm else 0.0 for norm in norms),
        1 / scales.key, 1 / scales.value, q.stride(0), k.stride(0), v.stride(0),
        heads, kv_heads, dim, cache.shape[3], step, power_of_two(dim // 2), num_warps=2,
    )  # fmt: skip


def route(gpu: Gpu, logits: Tensor, how: Routing, tokens: Tensor | None) -> tuple[Tensor, Tensor]:
    count, experts = logits.shape
    weights, ids = gpu.empty(count, how.top_k), gpu.empty(count, how.top_k, dtype=torch.int32)
    rule = routing.Rule(
        experts, how.top_k, how.normalize, how.scoring, how.scale, how.groups, how.kept_groups
    )
    gpu.launch(
        routing.route, (count,), logits, how.bias, how.table, tokens, weights, ids,
        logits.stride(0), rule, *map(power_of_two, (how.groups, experts // how.groups, how.top_k)),
        num_warps=1,
    )  # fmt: skip
    return weights, ids


def combine(gpu: Gpu, terms: Tensor, weights: Tensor, ids: Tensor, shared: Tensor | None) -> Tensor:
    (tokens, top_k), width = ids.shape, terms.shape[1]
    out = gpu.empty(tokens, width, dtype=terms.dtype)
    gpu.launch(
        routing.combine, (tokens, blocks(width, _BLOCK)), terms, weights, ids, shared, out,
        0 if shared is None else shared.stride(0), width, top_k, _BLOCK,
    )  # fmt: skip
    return out

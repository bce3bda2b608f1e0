"""Chooses how to multiply by a matrix, or by the experts that tokens were routed to."""

import torch
from torch import Tensor

from whimbrel.backends.cuda import rowwise, tuning
from whimbrel.backends.cuda.card import Card, blocks
from whimbrel.backends.cuda.kernels import products, routing, weights
from whimbrel.backends.cuda.kernels.chain import Early
from whimbrel.backends.cuda.kernels.curves import Finish
from whimbrel.backends.cuda.packing import PANEL, Matrix
from whimbrel.ops.params import Activation

_VECTOR_TOKENS = 2  # so few tokens seldom share an expert
_ROUNDED_ROWS = 32


def linear(card: Card, x: Tensor, weight: Matrix, activation: Activation | None = None) -> Tensor:
    """With an activation, the matrix is gated."""
    x, weight = rowwise.reorder(card, x, weight.input_order), weight.paired(x.dtype)
    if len(x) <= tuning.own_kernel_limit(weight):
        out = card.empty(len(x), weight.rows // (2 if activation else 1), dtype=x.dtype)
        return _multiply(card, x, weight, out, Finish(activation))
    bias = None if weight.bias is None else weight.bias[0].to(x.dtype)
    if rounds_inputs(card, x, weight):
        y = _by_fp8_units(card, x, weight)
        y = y if bias is None else y.add_(bias)
    else:
        dense = weight.values[0] if weight.format == "dense" else expand(card, weight, x.dtype)
        y = torch.nn.functional.linear(x, dense, bias)
    if activation is None:
        return y
    gate, up = y.chunk(2, dim=1)
    return rowwise.gate(card, gate, up, activation)


def logits(card: Card, x: Tensor, weight: Matrix, scale: float, soft_cap: float | None) -> Tensor:
    x, out = rowwise.reorder(card, x, weight.input_order), card.empty(len(x), weight.rows)
    return _multiply(card, x, weight, out, Finish(None, float(scale), soft_cap or None))


def expand(
    card: Card, weight: Matrix, dtype: torch.dtype, ids: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """The weights as floats: all of them, or rows `ids` times `scale`. Columns stay as stored."""
    count, height = (weight.rows, 32) if ids is None else (len(ids), 4)
    step = 2 * PANEL if weight.width % (2 * PANEL) == 0 else PANEL
    out = card.empty(count, weight.columns, dtype=dtype)
    card.launch(
        weights.expand_rows, (blocks(count, height) * blocks(weight.width, step),),
        weight.values, weight.scales, weight.offsets, ids, out,
        count, weight.rows, weight.columns, weight.width, float(scale),
        weight.format, weight.group, height, step,
    )  # fmt: skip
    return out


def expert_terms(
    card: Card, x: Tensor, gate_up: Matrix, down: Matrix, ids: Tensor, activation: Activation
) -> Tensor:
    """`[tokens, hidden]` → `[tokens · top_k, hidden]`: what each chosen expert returns."""
    gate_up, down, gated = gate_up.paired(x.dtype), down.paired(x.dtype), Finish(activation)
    pairs, top_k, count = ids.numel(), ids.shape[1], down.experts
    inner = card.empty(pairs, down.columns, dtype=x.dtype)
    terms = card.empty(pairs, down.rows, dtype=x.dtype)
    if not pairs:
        return terms
    if len(x) <= _VECTOR_TOKENS and gate_up.format == down.format == "dense":
        _by_vector(card, x, gate_up, inner, gated, experts=ids, share=top_k)
        _by_vector(card, inner, down, terms, Finish(), experts=ids)
        return terms

    first, second = (
        tuning.product_tile(card, weight, blocks(pairs, count), x.itemsize, routed=True)
        for weight in (gate_up, down)
    )
    tiles = card.empty(pairs // first.tokens + count, 3, dtype=torch.int32)
    order = card.empty(pairs, dtype=torch.int32)
    card.launch(
        routing.group_by_expert, (count,), ids, order, tiles, pairs, len(tiles), first.tokens,
        256 if pairs <= 1024 else 4096, num_warps=8,
    )  # fmt: skip
    groups = tiles, order
    x = rowwise.reorder(card, x, gate_up.input_order, ids, top_k)
    _by_tile(card, x, gate_up, inner, first, gated, groups, share=pairs // len(x))
    inner = rowwise.reorder(card, inner, down.input_order, ids)
    _by_tile(card, inner, down, terms, second, Finish(), groups)
    return terms


def multiplies_in_fp8(card: Card, dtype: torch.dtype, weight: Matrix) -> bool:
    """cuBLAS takes a scale for every 128 columns on Hopper alone."""
    fits = weight.group == PANEL and weight.rows % 16 == 0 and dtype.itemsize == 2
    return weight.format == "fp8" and card.sm == 90 and fits


def rounds_inputs(card: Card, x: Tensor, weight: Matrix) -> bool:
    """Whether `linear` rounds this `x` to FP8."""
    return len(x) > tuning.own_kernel_limit(weight) and multiplies_in_fp8(card, x.dtype, weight)


def _by_fp8_units(card: Card, x: Tensor, weight: Matrix) -> Tensor:
    """Rounds `x` to FP8 as well, for matrix units that are then twice as fast."""
    assert weight.scales is not None
    codes, scales = round_inputs(card, x)
    left, right = (part.view(torch.float8_e4m3fn) for part in (codes, weight.values[0]))
    return torch._scaled_mm(left, right.T, scales.T, weight.scales[0], out_dtype=x.dtype)[: len(x)]


def round_inputs(card: Card, x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 codes, laid out as weights are, and their scales `[panels, rows]`. Rows are padded."""
    tiles, panels = blocks(len(x), _ROUNDED_ROWS), blocks(x.shape[1], PANEL)
    codes = card.empty(tiles * _ROUNDED_ROWS, panels * PANEL, dtype=torch.uint8)
    scales = card.empty(panels, len(codes))
    card.launch(
        weights.round_inputs, (tiles * panels,), x, codes, scales,
        *x.shape, x.stride(0), _ROUNDED_ROWS, PANEL,
    )  # fmt: skip
    return codes, scales


def _multiply(card: Card, x: Tensor, weight: Matrix, out: Tensor, finish: Finish) -> Tensor:
    if len(x) == 1 and weight.format == "dense":
        _by_vector(card, x, weight, out, finish)
    elif len(x) == 1 and card.sm == 90 and weight.is_paired:
        from whimbrel.backends.cuda import hopper

        hopper.int4_product(card, x, weight, out, finish)
    elif len(x):
        tile = tuning.product_tile(card, weight, len(x), x.itemsize, routed=False)
        _by_tile(card, x, weight, out, tile, finish)
    return out


def _by_vector(
    card: Card,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    finish: Finish,
    experts: Tensor | None = None,
    share: int = 1,
) -> None:
    tile = tuning.vector_tile(weight)
    early = tuning.early_blocks(card, weight, finish) if experts is None else Early()
    card.launch(
        products.vector_product, (blocks(weight.rows, tile.rows), len(out)),
        x, weight.values, weight.bias, out, experts,
        weight.rows, weight.columns, x.stride(0),
        share, finish, tile.rows, tile.columns, early, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip


def _by_tile(
    card: Card,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    tile: tuning.Tile,
    finish: Finish,
    groups: tuple[Tensor, Tensor] | None = None,
    share: int = 1,
) -> None:
    token_tiles = len(groups[0]) if groups else blocks(len(x), tile.tokens)
    count = token_tiles * blocks(weight.rows, tile.rows) * tile.splits
    partials = card.empty(count if tile.splits > 1 else 0, tile.tokens, tile.rows)
    even = weight.columns % tile.columns == 0
    card.launch(
        products.tile_product, (count,),
        x, weight.values, weight.scales, weight.offsets, weight.bias, out, partials, card.counters,
        *(groups or (None, None)),
        len(x), weight.rows, weight.columns, weight.width, x.stride(0),
        tile.splits, weight.format, weight.group, share, finish,
        tile.tokens, tile.rows, tile.columns, even, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip

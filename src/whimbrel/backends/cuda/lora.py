"""Low-rank adapters on a GPU: `shrink` multiplies by A, and `expand` by B.

Both run after the base model's GEMM, and load their weights while it still runs. For a few tokens,
a block takes one token. For more, it takes those of one adapter within a tile of tokens.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels import epilogue, pdl
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.ops.activation import Activation
from whimbrel.ops.lora import LoraOps, LoraStack

_TILE_TOKENS = 32  # and the most that go one by one; at 64, Triton would use wgmma
_LONG_STEP = 512  # tokens
_TILE_RANK_BYTES = 1024  # with more for a token, a tile outgrows a desktop GPU's shared memory


class Tile(NamedTuple):
    """What a block takes, of a stack that has so many slots and parts, and that greatest rank."""

    slots: int
    parts: int
    max_rank: int
    tokens: int
    ranks: int
    width: int  # of one step: columns in `shrink`, and outputs in `expand`
    steps: int = 1
    warps: int = 4


@dataclass
class CudaLora(LoraOps):
    gpu: Gpu

    def add(
        self, x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, scale: float = 1.0
    ) -> None:
        self._expand(self._shrink(x, stack, slots, scale), stack, slots, out, out, None)

    def add_and_gate(
        self, x: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, activation: Activation
    ) -> Tensor:
        gated = self.gpu.empty(len(x), stack.widths[0], dtype=x.dtype)
        self._expand(self._shrink(x, stack, slots, 1.0), stack, slots, out, gated, activation)
        return gated

    def add_embedding(
        self, tokens: Tensor, stack: LoraStack, slots: Tensor, out: Tensor, scale: float = 1.0
    ) -> None:
        tile, columns = _tile(stack, is_tiled=False), out.shape[1]
        self.gpu.launch(
            lora_embed, (len(tokens), blocks(columns, tile.width)),
            tokens, stack.down, stack.up, stack.ranks, slots, out,
            stack.up.shape[2], columns, out.stride(0), float(scale), tile,
        )  # fmt: skip

    def _shrink(self, x: Tensor, stack: LoraStack, slots: Tensor, scale: float) -> Tensor:
        """The inner values, as float32 partial sums `[splits, tokens, parts, ranks]`."""
        tokens, columns = x.shape
        tile = _shrink_tile(self.gpu, stack, tokens)
        splits = blocks(columns, tile.steps * tile.width)
        inner = self.gpu.empty(splits, tokens, tile.parts, tile.ranks)
        self.gpu.launch(
            lora_shrink, (_groups(tokens, tile), splits, tile.parts),
            x, stack.down, stack.ranks, slots, inner,
            tokens, columns, x.stride(0), float(scale), tile, num_warps=tile.warps, num_stages=1,
        )  # fmt: skip
        return inner

    def _expand(
        self,
        inner: Tensor,
        stack: LoraStack,
        slots: Tensor,
        base: Tensor,
        out: Tensor,
        activation: Activation | None,
    ) -> None:
        tokens, widths = len(base), stack.widths
        tile = _expand_tile(self.gpu, stack, tokens)
        grid = _groups(tokens, tile), blocks(max(widths), tile.steps * tile.width)
        self.gpu.launch(
            lora_expand, (*grid, 1 if activation else tile.parts),
            inner, stack.up, stack.ranks, stack.borders, slots, base, out,
            tokens, sum(widths), base.stride(0), out.stride(0), len(inner),
            math.gcd(16, *widths), Epilogue(activation), tile, num_warps=tile.warps, num_stages=1,
        )  # fmt: skip


def _tile(stack: LoraStack, *, is_tiled: bool) -> Tile:
    slots, parts, max_rank, _ = stack.down.shape
    ranks = power_of_two(max(max_rank, 16))
    height = _TILE_TOKENS if is_tiled and ranks * stack.down.itemsize <= _TILE_RANK_BYTES else 1
    return Tile(slots, parts, max_rank, height, ranks, max(4096 // ranks, 16))


def _product_tile(gpu: Gpu, stack: LoraStack, tokens: int) -> Tile:
    return _tile(stack, is_tiled=gpu.deterministic or tokens > _TILE_TOKENS)


def _shrink_tile(gpu: Gpu, stack: LoraStack, tokens: int) -> Tile:
    """More splits of the columns fill the GPU sooner, but each block of `expand` adds them up."""
    tile = _product_tile(gpu, stack, tokens)
    width, splits = (4 * tile.width, 256) if tile.tokens == 1 else (tile.width, 128)
    steps = blocks(stack.down.shape[3], width * max(splits // tile.ranks, 1))
    return tile._replace(width=width, steps=steps)


def _expand_tile(gpu: Gpu, stack: LoraStack, tokens: int) -> Tile:
    tile = _product_tile(gpu, stack, tokens)
    if tile.tokens == 1:  # a lone warp sums over the ranks without shared memory
        return tile._replace(warps=tile.ranks * tile.width // 4096)
    # Among many tokens, most blocks find none for their adapter. So there are few, and long.
    is_long = tokens > _LONG_STEP and stack.down.itemsize == 2 and tile.ranks <= 128  # or it spills
    return tile._replace(width=max(tile.width // 2, 16), steps=4 if is_long else 1)


def _groups(tokens: int, tile: Tile) -> int:
    return tokens if tile.tokens == 1 else blocks(tokens, tile.tokens) * (tile.slots + 1)


@triton.jit
def _group(slots, tokens, TILE: tl.constexpr):
    """This block's slot, which may be −1, its tokens, and which of them use that slot."""
    group = tl.program_id(0)
    if TILE.tokens == 1:
        slot, m = tl.load(slots + group), group + tl.arange(0, 1)
        live = m < tokens
    else:
        slot = group % (TILE.slots + 1) - 1
        m = group // (TILE.slots + 1) * TILE.tokens + tl.arange(0, TILE.tokens)
        live = tl.load(slots + m, m < tokens, -2) == slot
    return slot.to(tl.int64), m.to(tl.int64), live


@triton.jit
def _leave(SM: tl.constexpr):
    """What a block without work does before it returns, since one at least has to wait."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        pdl.wait(SM)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def lora_shrink(
    x, down, ranks, slots, inner, tokens, columns, x_stride, scale,
    TILE: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """One split of the columns of `scale · x · downᵀ`, for one part."""
    pdl.release(SM)
    STEPS: tl.constexpr = TILE.steps
    slot, m, live = _group(slots, tokens, TILE)
    split, part = tl.program_id(1), tl.program_id(2)
    rank = tl.load(ranks + slot * TILE.parts + part, slot >= 0, 0)
    if rank * tl.max(live.to(tl.int32)) == 0:
        _leave(SM)
        return
    r = tl.arange(0, TILE.ranks)
    k = (split * (STEPS * TILE.width) + tl.arange(0, TILE.width))[None, :]
    down += ((slot * TILE.parts + part) * TILE.max_rank + r)[:, None] * columns
    weights = tl.load(down + k, (r < rank)[:, None] & (k < columns), 0.0)
    pdl.wait(SM)

    x += m[:, None] * x_stride
    sums = tl.zeros((m.shape[0], r.shape[0]), tl.float32)
    for step in range(STEPS):
        inputs = tl.load(x + k, live[:, None] & (k < columns), 0.0)
        current = weights
        if STEPS > 1:
            k += TILE.width
            weights = tl.load(
                down + k, (r < rank)[:, None] & (k < columns) & (step + 1 < STEPS), 0.0
            )
        if TILE.tokens == 1:
            sums += tl.sum(current.to(tl.float32) * inputs.to(tl.float32), 1)[None, :]
        else:
            sums = tl.dot(inputs, current.T, sums, input_precision="ieee")
    inner += ((split * tokens + m) * TILE.parts + part)[:, None] * TILE.ranks
    tl.store(inner + r[None, :], sums * scale, live[:, None])


@triton.jit
def _load_up(up, rank, n, inside, rows, TILE: tl.constexpr):
    r = tl.arange(0, TILE.ranks)[:, None]
    return tl.load(up + r * rows + n[None, :], (r < rank) & inside[None, :], 0.0)


@triton.jit
def _load_inner(inner, part, m, live, tokens, SPLITS: tl.constexpr, TILE: tl.constexpr):
    """Add up one part's splits of the inner values: `[ranks]` for one token, else for each."""
    r, stride = tl.arange(0, TILE.ranks), tokens * TILE.parts * TILE.ranks
    inner += (m * TILE.parts + part)[:, None] * TILE.ranks + r[None, :]
    if TILE.tokens == 1:
        PADDED: tl.constexpr = triton.next_power_of_2(SPLITS)
        split = tl.arange(0, PADDED)[:, None]
        values = tl.sum(tl.load(inner + split * stride, live[:, None] & (split < SPLITS), 0.0), 0)
    else:
        values = tl.zeros(inner.shape, tl.float32)
        for split in tl.static_range(SPLITS):
            values += tl.load(inner + split * stride, live[:, None], 0.0)
    return values


@triton.jit
def _product(values, weights, TILE: tl.constexpr):
    if TILE.tokens == 1:
        y = tl.sum(values[:, None] * weights.to(tl.float32), 0)[None, :]
    else:
        y = tl.dot(values.to(weights.dtype), weights, input_precision="ieee")
    return y


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slots"])
def lora_expand(
    inner, up, ranks, borders, slots, base, out, tokens, rows, base_stride, out_stride,
    SPLITS: tl.constexpr, ALIGNMENT: tl.constexpr, EPILOGUE: tl.constexpr, TILE: tl.constexpr,
    SM: tl.constexpr,
):  # fmt: skip
    """`out = base + inner · up`, for some outputs of one part, or of a gate and an up part."""
    pdl.release(SM)
    GATED: tl.constexpr = EPILOGUE.activation is not None
    STEPS: tl.constexpr = TILE.steps
    slot, m, live = _group(slots, tokens, TILE)
    part = tl.program_id(2)
    start = tl.multiple_of(tl.load(borders + part), ALIGNMENT)
    end = tl.multiple_of(tl.load(borders + part + 1), ALIGNMENT)
    start += tl.program_id(1) * STEPS * TILE.width
    rank = tl.load(ranks + slot * TILE.parts + part, slot >= 0, 0)
    has_work = (start < end) & (tl.max(live.to(tl.int32)) > 0)
    if not GATED:
        has_work &= rank > 0
    if not has_work:
        _leave(SM)
        return
    n = start + tl.arange(0, TILE.width)
    up += slot * TILE.max_rank * rows
    weights = _load_up(up, rank, n, n < end, rows, TILE)
    if GATED:
        second_rank = tl.load(ranks + slot * TILE.parts + 1, slot >= 0, 0)
        second_weights = _load_up(up + end, second_rank, n, n < end, rows, TILE)
    pdl.wait(SM)

    base += m[:, None] * base_stride
    values = _load_inner(inner, part, m, live & (rank > 0), tokens, SPLITS, TILE)
    if GATED:
        second_values = _load_inner(inner, 1, m, live & (second_rank > 0), tokens, SPLITS, TILE)
    for step in tl.static_range(STEPS):
        if step > 0:
            n += TILE.width
            weights = _load_up(up, rank, n, n < end, rows, TILE)
            if GATED:
                second_weights = _load_up(up + end, second_rank, n, n < end, rows, TILE)
        inside = live[:, None] & (n < end)[None, :]
        y = tl.load(base + n[None, :], inside, 0.0).to(tl.float32)
        if GATED:
            second = tl.load(base + end + n[None, :], inside, 0.0).to(tl.float32)
            second += _product(second_values, second_weights, TILE)
        y += _product(values, weights, TILE)
        if GATED:
            y = epilogue.activate(y, second, EPILOGUE)
        tl.store(out + m[:, None] * out_stride + n[None, :], y, inside)


@triton.jit
def lora_embed(
    tokens, down, up, ranks, slots, out, rows, columns, out_stride, scale,
    TILE: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.follow(SM)
    m = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + m).to(tl.int64)
    rank = tl.load(ranks + slot, slot >= 0, 0)
    if rank == 0:
        return
    r, n = tl.arange(0, TILE.ranks), tl.program_id(1) * TILE.width + tl.arange(0, TILE.width)
    inner = tl.load(up + (slot * TILE.max_rank + r) * rows + tl.load(tokens + m), r < rank, 0.0)
    weights = _load_up(down + slot * TILE.max_rank * columns, rank, n, n < columns, columns, TILE)
    y = tl.sum(inner.to(tl.float32)[:, None] * weights.to(tl.float32), 0) * scale
    out += m * out_stride + n
    tl.store(out, y + tl.load(out, n < columns).to(tl.float32), n < columns)

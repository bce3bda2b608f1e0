"""The tile sizes that ship. They were measured on an H100; nothing is tuned at start-up."""

import math
from typing import NamedTuple

from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.kernels.pdl import L2Prefetch
from whimbrel.backends.cuda.packing import PANEL, Matrix


class Tile(NamedTuple):
    tokens: int
    rows: int
    columns: int
    warps: int = 4
    stages: int = 3
    splits: int = 1  # blocks that share the columns of one tile
    fp8_inputs: bool = False  # whether inputs are rounded, for the FP8 matrix units


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def own_kernel_limit(weight: Matrix) -> int:
    """Above this many tokens cuBLAS is faster, even if the weights must be expanded for it."""
    return 32 if weight.format == "dense" else 256


def gemv_tile(weight: Matrix) -> Tile:
    """Small blocks: each has most of its weights before its input exists."""
    if weight.columns < 2048:
        return Tile(1, 8, 256)
    if weight.columns > 4096:
        return Tile(1, 8, 2048)
    return Tile(1, 2, 1024 if weight.nbytes <= 2**25 else 2048)


def fp8_gemv_tile(weight: Matrix) -> Tile:
    """For one token on Hopper. A thread takes 16 columns of each row in a step."""
    warps = min(power_of_two(blocks(weight.width, 512)), 8 if weight.width <= 4096 else 4)
    return Tile(1, 8, 512 * warps, warps)


def l2_prefetch(gpu: Gpu, weight: Matrix, epilogue: Epilogue) -> L2Prefetch:
    """Only gated matrices of middling size gain."""
    if not (epilogue.activation and 2**25 <= weight.nbytes <= 2**27):
        return L2Prefetch()
    return (
        L2Prefetch(2 * gpu.processors, 8)
        if weight.format == "dense"
        else L2Prefetch(gpu.processors, 32)
    )


def gemm_tile(gpu: Gpu, weight: Matrix, tokens: int, size: int, *, routed: bool) -> Tile:
    """For `tokens` rows to a matrix, on average, with activations of `size` bytes."""
    dense = weight.format == "dense"
    if size == 4:
        return Tile(16, 32, 32 if dense else PANEL, stages=2)
    height = min(max(power_of_two(tokens), 16), 128 if gpu.has_large_shared_memory else 64)
    if height >= 64:
        stages = 3 if gpu.has_large_shared_memory or (dense and gpu.sm) else 2
        tile = Tile(height, 128, 64 if dense else PANEL, 8, stages)
    else:
        tile = Tile(height, 64, PANEL, 4, 4 if gpu.has_large_shared_memory else 3)
    if routed:
        return tile
    if (
        weight.format == "int4"
        and height <= 32
        and gpu.has_large_shared_memory
        and weight.width % 256 == 0
    ):
        return _few_int4_tokens(gpu, weight, height)
    count = blocks(weight.rows, tile.rows) * blocks(tokens, height)
    wanted = gpu.processors * (1 if height >= 64 else 3)
    splits = max(min(wanted // count, weight.width // (4 * tile.columns), 8), 1)
    return tile._replace(splits=splits)


def _few_int4_tokens(gpu: Gpu, weight: Matrix, height: int) -> Tile:
    """Widening the weights is what takes the time, and wide steps hide most of it."""
    if height == 32 and weight.rows > 128 * gpu.processors:
        return Tile(height, 128, 128, 8, 4)
    if (
        height == 32 and gpu.processors // blocks(weight.rows, 128) == 4
    ):  # four splits fill the card
        return Tile(height, 128, 256, 8, 3, splits=min(weight.width // 256, 4))
    wanted, steps = (4 if height == 16 else 3) * gpu.processors, weight.width // 256
    splits = min(wanted // blocks(weight.rows, 64), steps * 8 // height, 8)
    return Tile(height, 64, 256, 4, 3, splits=1 << max(splits.bit_length() - 1, 0))


def hopper_tile(gpu: Gpu, weight: Matrix, tokens: int, size: int) -> Tile | None:
    """For Hopper's GEMM, or `None` where that does not apply or another kernel is faster."""
    fp8_inputs = _takes_fp8_inputs(weight) and tokens > 32
    is_quick_to_widen = weight.format == "int4"
    least, most = (17, math.inf) if is_quick_to_widen else (2, math.inf if fp8_inputs else 1024)
    if not (_fits_hopper(gpu, weight, size) and least <= tokens <= most):
        return None
    steps = weight.width // PANEL
    is_large = blocks(weight.rows, 256) * blocks(tokens, 128) * steps > 14 * gpu.processors
    height = min(max(power_of_two(tokens), 16), 128 if is_large else 64)
    tile = _hopper_tile(gpu, weight, height, fp8_inputs)
    # A split shortens a block's work, but the last block must then read one more part.
    resident = 2 * gpu.processors * 4 // tile.warps
    left = blocks(weight.rows, tile.rows) * blocks(tokens, height) % resident
    best = round(math.sqrt(steps * (0.3 if fp8_inputs else 0.6)))
    return tile._replace(splits=max(min(resident // left, best, 8), 1) if left else 1)


def hopper_expert_tile(
    gpu: Gpu, gate_up: Matrix, down: Matrix, pairs: int, size: int
) -> Tile | None:
    """As `hopper_tile`, for both products of so many pairs of a token and an expert."""
    both, each = (gate_up, down), blocks(pairs, down.experts)
    if not all(_fits_hopper(gpu, weight, size) and weight.input_order is None for weight in both):
        return None
    if all(map(_takes_fp8_inputs, both)) and each > 4:
        height = 32 if each <= 16 else 64 if each <= 128 else 128
        return _hopper_tile(gpu, gate_up, height, fp8_inputs=True)
    if each <= 64:
        return None
    return min((_hopper_tile(gpu, weight, 128) for weight in both), key=lambda tile: tile.stages)


def _fits_hopper(gpu: Gpu, weight: Matrix, size: int) -> bool:
    """The copy engine needs each half's scales, and each row of inputs, aligned to 16 bytes."""
    is_aligned = weight.rows % 32 == weight.columns % 8 == 0
    return (gpu.sm, size) == (90, 2) and weight.format != "dense" and is_aligned


def _takes_fp8_inputs(weight: Matrix) -> bool:
    return weight.format == "fp8" and weight.group == PANEL


def _hopper_tile(gpu: Gpu, weight: Matrix, height: int, fp8_inputs: bool = False) -> Tile:
    """Two consumers share a processor, in one block or two, with all the stages that fit."""
    consumers = 2 if height == 128 else 1
    row_bytes = weight.nbytes // (weight.experts * weight.rows * weight.width // PANEL)
    stage = 128 * consumers * row_bytes + height * PANEL * (1 if fp8_inputs else 2)
    room = consumers * (gpu.shared_memory // 2 - 10 * 1024)  # the rest is for transposing sums
    return Tile(height, 128 * consumers, PANEL, 4 * consumers, min(room // stage, 8), 1, fp8_inputs)


def prefill_tile(gpu: Gpu, head_dim: int, size: int) -> AttentionTile:
    if head_dim * size > 256:
        return AttentionTile(32, 16, 4, 2)
    return (
        AttentionTile(128, 64, 8, 3) if gpu.has_large_shared_memory else AttentionTile(64, 32, 4, 3)
    )


def decode_tile(rows: int, head_dim: int, size: int, cached_size: int) -> AttentionTile:
    """For `rows` queries of one KV head, heads and tokens together."""
    keys, most = (64, 64) if head_dim * size <= 256 else (16, 32)
    return AttentionTile(
        min(max(power_of_two(rows), 16), most), keys, 4, 3 if cached_size == 1 else 2
    )


def decode_splits(gpu: Gpu, sequences: int, page_size: int) -> tuple[int, int]:
    """The most runs to cut the keys of each of `sequences` into, and the keys in the shortest.

    Few sequences are cut to fill the card. Of many, only long ones are, lest they finish late.
    """
    splits = min(blocks(2 * gpu.processors, sequences), max(gpu.processors // sequences, 8), 32)
    return (splits, page_size) if splits > 1 else (4, 4096)


def index_tile(gpu: Gpu, heads: int, run: int, *, exact: bool) -> Tile:
    """Keys are its rows, and `tokens` times the heads its columns. `splits` is for each processor.

    `run` tokens share their keys.
    """
    heads = max(power_of_two(heads), 16)
    tokens = max(min(power_of_two(run), 128 // heads), 1)
    if exact:
        return Tile(1, 32, heads, stages=2, splits=4)
    return Tile(tokens, 64, tokens * heads, 4, 3, splits=12)


def hopper_index_tile(heads: int, run: int) -> Tile:
    """As `index_tile`, but for the splits."""
    heads = max(power_of_two(heads), 16)
    tokens = max(min(power_of_two(run), 128 // heads), 1)
    return Tile(tokens, 64, tokens * heads, stages=4)


def hopper_index_splits(gpu: Gpu, tiles: int, run: int) -> int:
    """Decodes fill the card once, unless their unequal lengths would then leave it idle."""
    most = 16 * gpu.processors // tiles
    return most if run > 8 else min(max(4 * gpu.processors // tiles, 8), most)


def selection_warps(listed: int) -> int:
    return min(max(listed // 512, 4), 16)


def latent_tile(gpu: Gpu, heads: int, size: int) -> AttentionTile:
    if size == 4:
        return AttentionTile(16, 16, 8, 1)
    if heads > 16 and gpu.has_large_shared_memory:
        return AttentionTile(32, 32, 8, 2)
    return AttentionTile(16, 32 if gpu.has_large_shared_memory else 16, 4, 2)


def expanded_tile(gpu: Gpu, size: int) -> AttentionTile:
    if size == 4:
        return AttentionTile(16, 16, 4, 1)
    return (
        AttentionTile(128, 64, 8, 2) if gpu.has_large_shared_memory else AttentionTile(64, 32, 4, 2)
    )

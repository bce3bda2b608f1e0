"""The tile sizes that ship. They were measured on an H100; nothing is tuned at start-up.

`dispatch.TABLE` says which function serves which launch. `size` is the bytes of an activation.
"""

import math
from typing import NamedTuple

from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.packing import PANEL, Matrix

MOST_GEMV_WARPS = 16
MOST_GEMV_TERMS = MOST_GEMV_WARPS  # of a token, that a block sums; on Hopper each needs a warp
_HELD_BYTES = 160 * 1024  # of weights, that the registers of an SM can hold


class Tile(NamedTuple):
    """The part of a GEMM that one block computes in one step, and how that block is launched."""

    tokens: int
    rows: int
    columns: int
    warps: int = 4
    stages: int = 3
    splits: int = 1  # blocks that share the columns of one tile
    fp8_inputs: bool = False  # whether inputs are rounded, for the FP8 tensor cores


class AttentionTile(NamedTuple):
    """The queries and keys that one block takes in one step."""

    rows: int
    keys: int
    warps: int
    stages: int


def gemv_tile(gpu: Gpu, weight: Matrix, tokens: int, size: int) -> Tile:
    """The tile for a one-token GEMV with dense weights. Its blocks fill whole waves if they can."""
    if weight.experts > 1:
        return Tile(1, 2, 2048)
    if weight.columns > 4096:
        return Tile(1, 2, 1024) if weight.rows <= 16 * gpu.processors else Tile(1, 4, 2048, 8)
    if weight.columns <= 1024:
        return Tile(1, 8, 256)
    is_one_wave = weight.columns < weight.rows <= 24 * gpu.processors
    return Tile(1, 2 if is_one_wave or not fits_registers(gpu, weight) else 4, 1024)


def fits_registers(gpu: Gpu, weight: Matrix) -> bool:
    """Whether one wave of a GEMV's blocks can hold all of a matrix."""
    return weight.values.nbytes <= _HELD_BYTES * gpu.processors


def held_steps(tile: Tile) -> int:
    """The steps of the dense GEMV whose weights fit in registers: 128 weights for each thread."""
    return 128 * 32 * tile.warps // (tile.rows * tile.columns)


def hopper_gemv_tile(gpu: Gpu, weight: Matrix, tokens: int, size: int) -> Tile:
    """The tile for Hopper's GEMV, in which a warp takes eight pieces of each row in a step."""
    piece = min(weight.group, 64) if weight.format == "int4" else 32
    warps = power_of_two(blocks(weight.width, 8 * piece))
    if weight.format == "int4" or warps > MOST_GEMV_WARPS:
        warps = min(warps, 8)
    return Tile(1, 16, 8 * piece * warps, warps)


def gemv_registers(weight: Matrix, once: bool) -> int:
    """The most registers for a thread of Hopper's GEMV. Fewer let more blocks load at once."""
    return 128 if not once else 80 if weight.format == "int4" else 64


def skinny_tile(gpu: Gpu, weight: Matrix, tokens: int, size: int) -> Tile:
    """The tile for Hopper's skinny GEMM, in which a warp takes 128 columns in a step."""
    return Tile(8, 16, 1024, 8)


def expert_tile(gpu: Gpu, weight: Matrix, tokens: int, size: int) -> Tile:
    """The tile for Triton's GEMM, with no split. Each matrix gets `tokens` on average."""
    dense, large = weight.format == "dense", "large_shared_memory" in gpu.features
    if size == 4:
        return Tile(16, 32, 32 if dense else PANEL, stages=2)
    # Half of the experts get more than the average, and should not read their weights twice.
    most = 2 * tokens if weight.experts > 1 and tokens <= 16 else tokens
    height = min(max(power_of_two(most), 16), 128 if large else 64)
    if height < 64:
        return Tile(height, 64, PANEL, 4, 4 if large else 3)
    if dense and height == 128 and weight.experts > 1 and weight.rows % 256 == 0:
        return Tile(height, 256, 64, 8, 4)
    stages = 3 if large or (dense and gpu.shared_memory > 2**16) else 2
    return Tile(height, 128, 64 if dense else PANEL, 8, stages)


def gemm_tile(gpu: Gpu, weight: Matrix, tokens: int, size: int) -> Tile:
    """The tile for Triton's GEMM with one matrix, whose columns are split to fill the GPU."""
    # A narrow matrix, such as a router, needs small tiles to reach enough of the GPU.
    is_narrow = 8 * blocks(weight.rows, 128) * blocks(tokens, 128) < gpu.processors
    tile = expert_tile(gpu, weight, min(tokens, 32) if is_narrow else tokens, size)
    large = "large_shared_memory" in gpu.features
    if size == 4:
        return tile
    if weight.format == "int4" and tile.tokens <= 32 and large and weight.width % 256 == 0:
        return _few_int4_tokens(gpu, weight, tile.tokens)
    count = blocks(weight.rows, tile.rows) * blocks(tokens, tile.tokens)
    wanted = gpu.processors * (1 if tile.tokens >= 64 else 3)
    splits = max(min(wanted // count, weight.width // (4 * tile.columns), 8), 1)
    return tile._replace(splits=splits)


def fixed_gemm_tile(gpu: Gpu, weight: Matrix, tokens: int, size: int) -> Tile:
    """One tile for any number of tokens, since Triton chooses a sum's order by the tile."""
    return expert_tile(gpu, weight, 64, size)


def _few_int4_tokens(gpu: Gpu, weight: Matrix, height: int) -> Tile:
    """The int4 tile for up to 32 tokens. Dequantising takes the time, and wide steps hide it."""
    if height == 32 and weight.rows > 128 * gpu.processors:
        return Tile(height, 128, 128, 8, 4)
    if height == 32 and gpu.processors // blocks(weight.rows, 128) == 4:  # four splits fill it
        return Tile(height, 128, 256, 8, 3, splits=min(weight.width // 256, 4))
    wanted, steps = (4 if height == 16 else 3) * gpu.processors, weight.width // 256
    splits = min(wanted // blocks(weight.rows, 64), steps * 8 // height, 8)
    return Tile(height, 64, 256, 4, 3, splits=1 << max(splits.bit_length() - 1, 0))


def hopper_tile(gpu: Gpu, weight: Matrix, tokens: int, size: int, fp8_inputs: bool = False) -> Tile:
    """The tile for Hopper's GEMM with one matrix. Only its last wave of tiles is split."""
    # With FP8 inputs there are three tiles, and the warm-up must meet each at a power of two.
    steps, most = weight.width // PANEL, power_of_two(tokens) if fp8_inputs else tokens
    is_alone = fp8_inputs and _has_few_tiles(gpu, weight, most)
    work = blocks(weight.rows, 256) * blocks(most, 128) * steps
    is_large = not is_alone and work > (16 if fp8_inputs else 14) * gpu.processors
    height = min(max(power_of_two(tokens), 16), 128 if is_large else 64)
    tile = _hopper_tile(gpu, weight, height, fp8_inputs, is_alone)
    # A split shortens a block's work, but the last block must then read one more part.
    resident = hopper_blocks(gpu, weight, tile)
    left = blocks(weight.rows, tile.rows) * blocks(tokens, height) % resident
    best = round(math.sqrt(steps * (0.3 if fp8_inputs else 0.6)))
    return tile._replace(splits=max(min(resident // left, best, 8), 1) if left else 1)


def unsplit_hopper_tile(
    gpu: Gpu, weight: Matrix, tokens: int, size: int, fp8_inputs: bool = False
) -> Tile:
    """A tile that takes all columns. Each such tile adds them in the same order."""
    fills = 3 * blocks(weight.rows, 256) * blocks(tokens, 128) > 2 * gpu.processors
    height = min(max(power_of_two(tokens), 16), 128 if fills else 64)
    return _hopper_tile(gpu, weight, height, fp8_inputs, _has_few_tiles(gpu, weight, tokens))


def hopper_expert_tile(
    gpu: Gpu, weight: Matrix, tokens: int, size: int, fp8_inputs: bool = False
) -> Tile:
    height = 32 if tokens <= 16 else 64 if tokens <= 64 else 128
    return _hopper_tile(gpu, weight, height, fp8_inputs)


def hopper_blocks(gpu: Gpu, weight: Matrix, tile: Tile) -> int:
    """How many blocks of Hopper's GEMM run at once."""
    two_fit = tile.warps == 4 and 2 * tile.stages * _stage_bytes(weight, tile) <= gpu.shared_memory
    return gpu.processors * (2 if two_fit else 1)


def _has_few_tiles(gpu: Gpu, weight: Matrix, tokens: int) -> bool:
    """Whether each tile can have an SM to itself. More stages then gain more than splits would."""
    return blocks(weight.rows, 128) * blocks(tokens, 64) <= gpu.processors


def _hopper_tile(
    gpu: Gpu, weight: Matrix, height: int, fp8_inputs: bool = False, is_alone: bool = False
) -> Tile:
    """A tile of `height` tokens, with all the stages that fit.

    Two consumers share an SM, in one block or in two, unless a block `is_alone` there.
    """
    consumers, step = 2 if height == 128 else 1, 64 if weight.format == "dense" else PANEL
    tile = Tile(height, 128 * consumers, step, 4 * consumers, fp8_inputs=fp8_inputs)
    half = gpu.shared_memory // 2 - 10 * 1024  # a consumer transposes sums in 8 KiB of the rest
    room, most = (2 * half, 12) if is_alone else (consumers * half, 8)
    return tile._replace(stages=min(room // _stage_bytes(weight, tile), most))


def _stage_bytes(weight: Matrix, tile: Tile) -> int:
    row_bytes = weight.nbytes * tile.columns // (weight.experts * weight.rows * weight.width)
    return tile.rows * row_bytes + tile.tokens * tile.columns * (1 if tile.fp8_inputs else 2)


def prefill_tile(gpu: Gpu, head_dim: int, size: int) -> AttentionTile:
    if head_dim > 256:
        return _wide_head_tile(32, size)
    is_wide = head_dim * size > 256
    if "large_shared_memory" in gpu.features and (size == 2 or not is_wide):
        return AttentionTile(128, 64, 8, 2 if is_wide else 3)
    return AttentionTile(32, 16, 4, 2) if is_wide else AttentionTile(64, 32, 4, 3)


def fixed_attention_tile(gpu: Gpu, head_dim: int, size: int) -> AttentionTile:
    """One tile for prompts and decodes, with the fewest rows that `wgmma` takes."""
    if "large_shared_memory" in gpu.features and size == 2 and head_dim <= 256:
        return AttentionTile(64, 64 if head_dim <= 128 else 32, 4, 2)
    return prefill_tile(gpu, head_dim, size)


def decode_tile(rows: int, head_dim: int, size: int, cached_size: int) -> AttentionTile:
    """The tile for `rows` queries of one KV head, heads and tokens together."""
    if head_dim > 256:
        return _wide_head_tile(rows, size)
    keys, most = (64, 64) if head_dim * size <= 256 else (16, 32)
    stages = 3 if cached_size == 1 else 2
    return AttentionTile(min(max(power_of_two(rows), 16), most), keys, 4, stages)


def _wide_head_tile(rows: int, size: int) -> AttentionTile:
    """The tile for heads of 512, whose sums spill from registers past four rows to a warp."""
    if size == 4:
        return AttentionTile(16, 16, 8, 1)  # more would not fit in 99 KiB of shared memory
    return AttentionTile(32, 16, 8, 2) if rows > 16 else AttentionTile(16, 16, 4, 2)


def decode_splits(gpu: Gpu, sequences: int, page_size: int) -> tuple[int, int]:
    """The most splits of the keys of each of `sequences`, and the fewest keys in a split.

    Few sequences are split to fill the GPU. Of many, only the long ones are, or they finish late.
    """
    splits = min(blocks(2 * gpu.processors, sequences), max(gpu.processors // sequences, 8), 32)
    return (splits, page_size) if splits > 1 else (4, 4096)


def index_tile(gpu: Gpu, heads: int, tokens: int, run: int, exact: bool) -> Tile:
    """The tile for the indexer's logits, where `run` tokens in a row share their keys.

    Keys are its rows, and its tokens times the heads are its columns. `splits` cut the keys.
    """
    heads = max(power_of_two(heads), 16)
    if exact:
        return Tile(1, 32, heads, stages=2, splits=blocks(4 * gpu.processors, tokens))
    height = 1 if gpu.deterministic else max(min(power_of_two(run), 128 // heads), 1)
    splits = blocks(12 * gpu.processors, blocks(tokens, height))
    return Tile(height, 64, height * heads, 4, 3, splits)


def hopper_index_tile(gpu: Gpu, heads: int, tokens: int, run: int, exact: bool) -> Tile:
    """Hopper's `index_tile`. Decodes fill the GPU once, unless unequal lengths would idle it."""
    tile = index_tile(gpu, heads, tokens, run, exact)
    tiles = blocks(tokens, tile.tokens)
    most = 16 * gpu.processors // tiles
    splits = most if run > 8 else min(max(4 * gpu.processors // tiles, 8), most)
    return tile._replace(stages=4 if run > 8 or gpu.deterministic else 2, splits=splits)


def selection_warps(listed: int) -> int:
    return min(max(listed // 512, 4), 16)


def latent_tile(gpu: Gpu, heads: int, size: int) -> AttentionTile:
    """The tile for absorbed latent attention, whose rows are the heads of one token."""
    large = "large_shared_memory" in gpu.features
    if size == 4:
        return AttentionTile(16, 16, 8, 1)
    if heads > 16 and large:
        return AttentionTile(32, 32, 8, 2)
    return AttentionTile(16, 32 if large else 16, 4, 2)


def expanded_tile(gpu: Gpu, size: int) -> AttentionTile:
    """The tile for latent attention over keys that were expanded for each head."""
    if size == 4:
        return AttentionTile(16, 16, 4, 1)
    if "large_shared_memory" in gpu.features:
        return AttentionTile(128, 64, 8, 2)
    return AttentionTile(64, 32, 4, 2)


def stepwise_tile(gpu: Gpu, key_dim: int, rows: int) -> Tile:
    """The tile of recurrent state for one warp, out of so many `rows` in all."""
    is_full = gpu.deterministic or rows > 64 * gpu.processors
    return Tile(1, 8 if is_full else 4, max(power_of_two(key_dim), 16), 1)


def chunked_tile(gpu: Gpu, key_dim: int) -> Tile:
    """The tile of recurrent state that one block carries through a prompt's chunks."""
    columns = max(power_of_two(key_dim), 16)
    stages = 3 if "large_shared_memory" in gpu.features else 2
    return Tile(64, 64, columns, 4, stages if columns <= 128 else 1)


def chunk_matrices_options(gpu: Gpu, key_dim: int) -> dict[str, int]:
    """On Hopper, a limit on registers lets three blocks share an SM."""
    return {"maxnreg": 168} if "wgmma" in gpu.features and key_dim <= 128 else {}

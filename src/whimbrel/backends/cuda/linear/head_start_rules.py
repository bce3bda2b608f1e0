"""Chooses what a product for a few tokens loads before its input exists. Measured on an H100.

Attention leaves memory idle for about 25 MB. Its output projection takes what it can of that, and
the MLP's gated matrix the rest. A matrix's shape tells where it stands in a layer: those that feed
attention have more rows than columns.
"""

from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.kernels.head_start import PIECE_BYTES, HeadStart
from whimbrel.backends.cuda.packing import Matrix
from whimbrel.backends.cuda.tuning import Tile, fits_registers

_PACE = 0.85  # of the rated bandwidth
_HARMLESS_BYTES = 2**20  # so short a burst holds nothing up
_LARGEST_GATED_BYTES = 2**27  # beside a larger one, the output projection leaves no idle time
# The rows, for each SM, of blocks that start at once. A later one would wait with memory idle.
_FIRST_WAVE_ROWS = {"dense": 20, "fp8": 24, "int4": 32}


def head_start(
    gpu: Gpu, weight: Matrix, tile: Tile, epilogue: Epilogue, most_steps: int = 1
) -> HeadStart:
    """The early loads of a kernel that can hold `most_steps` of its weights."""
    size, is_dense = weight.values.nbytes, weight.format == "dense"
    if "pdl" not in gpu.features or not gpu.bandwidth or weight.experts > 1:
        return HeadStart()
    if size <= _HARMLESS_BYTES or weight.values.data_ptr() % 16:  # as a prefetch must be aligned
        return HeadStart(most_steps)
    if tile.tokens == 1 and fits_registers(gpu, weight):
        return _in_turns(gpu, weight, tile, most_steps)
    if epilogue.activation:
        if tile.tokens > 1:
            return _prefetching(gpu, size, steps=1, pieces=12)
        if size <= _LARGEST_GATED_BYTES:
            return _prefetching(gpu, size, steps=0, pieces=16)
        return HeadStart(min(most_steps, 2))
    if is_dense and weight.rows <= weight.columns:
        return _prefetching(gpu, size, 1 if weight.columns <= 4096 else min(most_steps, 3), 8)
    if not is_dense and weight.rows >= weight.columns:
        return _in_turns(gpu, weight, tile, 1)
    return HeadStart()


def _in_turns(gpu: Gpu, weight: Matrix, tile: Tile, steps: int) -> HeadStart:
    """The first wave of blocks loads so many `steps`, one block after another."""
    share = min(steps * tile.columns / weight.columns, 1) * tile.rows / weight.rows
    count = _FIRST_WAVE_ROWS[weight.format] * gpu.processors // tile.rows
    return HeadStart(steps, count, _interval(gpu, share * weight.values.nbytes))


def _prefetching(gpu: Gpu, size: int, steps: int, pieces: int) -> HeadStart:
    """Two blocks to an SM prefetch up to so many `pieces` each, of a matrix of `size` bytes."""
    count, piece = 2 * gpu.processors, PIECE_BYTES.value
    return HeadStart(steps, count, _interval(gpu, piece), min(pieces, size // (count * piece)))


def _interval(gpu: Gpu, size: float) -> int:
    """The picoseconds in which a head start loads `size` bytes."""
    return round(size / (_PACE * gpu.bandwidth) * 1e12)

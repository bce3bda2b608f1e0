"""What a product for a few tokens loads while the kernels before it still run.

Norms and attention leave memory idle, so weights can load beside them. But a burst of loads fills
the queues of the memory system, and those kernels then lose as much time as the product gains. So
the first blocks take turns by the clock, at a rate that memory keeps up with.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from whimbrel.backends.cuda.kernels import pdl

PIECE_BYTES = tl.constexpr(4096)


@dataclass(frozen=True)
class HeadStart:
    """The early loads of one launch."""

    steps: int = 1  # of its own weights, which each block loads into registers
    blocks: int = 0  # that first take turns
    interval: int = 0  # picoseconds from one turn to the next
    pieces: int = 0  # of the matrix, which each of those prefetches into L2, one in each turn


@triton.jit
def take_turns(values, rows, length, block, lane, HEAD: tl.constexpr, SM: tl.constexpr):
    """Hold `block` until its last turn. `values` are `[rows, length]`; `lane` numbers all threads.

    Pieces are spread evenly over the matrix: hits in a row would leave memory idle again.
    """
    if HEAD.blocks > 0:  # noqa: SIM102 (known when compiling, as the next test is not)
        if block < HEAD.blocks:
            TURNS: tl.constexpr = HEAD.blocks * max(HEAD.pieces, 1)
            start, gap = globaltimer(), tl.cast(rows, tl.int64) * length // TURNS // 8 * 8
            for turn in range(block, TURNS, HEAD.blocks):
                due = (turn * HEAD.interval // 1000).to(tl.uint32)
                # Unsigned, so that a clock which is set back ends the wait.
                while (globaltimer() - start).to(tl.uint32) < due:
                    _doze()
                if HEAD.pieces > 0:
                    size = tl.where(lane == 0, PIECE_BYTES, 0)
                    pdl.prefetch(values + turn * gap + lane * 0, size, SM)


@triton.jit
def _doze():
    """Leave the SM to other warps for a moment."""
    tl.inline_asm_elementwise(
        "nanosleep.u32 32; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
    )

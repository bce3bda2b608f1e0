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
    turn: int = 0  # picoseconds from one to the next
    pieces: int = 0  # of the matrix, which each of those prefetches into L2, one in each turn


@triton.jit
def take_turns(values, count, block, lane, HEAD: tl.constexpr, SM: tl.constexpr):
    """Hold `block` until its last turn. The matrix has `count` `values`; `lane` numbers threads.

    Pieces are spread evenly over the matrix: hits in a row would leave memory idle again.
    """
    if HEAD.blocks > 0:  # noqa: SIM102 (known when compiling, as the next test is not)
        if block < HEAD.blocks:
            TURNS: tl.constexpr = HEAD.blocks * max(HEAD.pieces, 1)
            start, gap = globaltimer(), count // TURNS // 8 * 8
            for turn in range(block, TURNS, HEAD.blocks):
                while globaltimer() - start < turn * HEAD.turn // 1000:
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

"""Programmatic dependent launch, by which kernels overlap on sm_90 and later.

A step for one token is hundreds of kernels of a few microseconds each. So a kernel lets the next
one start early, mostly at once. That one may read what no kernel writes, such as weights and page
tables, and must `wait` before it touches anything else; `begin_product` makes the one exception.
One block at least must wait before it returns.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def release(SM: tl.constexpr):
    """Let the next kernel start."""
    if SM >= 90:
        gdc_launch_dependents()


@triton.jit
def wait(SM: tl.constexpr):
    """Wait until all earlier kernels have ended."""
    if SM >= 90:
        gdc_wait()


@triton.jit
def follow(SM: tl.constexpr):
    """`release` and `wait`, for a kernel that has nothing to load early."""
    release(SM)
    wait(SM)


@triton.jit
def begin_product(experts, gains, SM: tl.constexpr):
    """Start a GEMV, so that it may then read `experts`.

    One without `gains` releases only once it has waited. One with `gains` always follows such a
    launch. It thus starts after `experts` were written, and can load weights before it waits.
    """
    if experts is not None and gains is None:
        wait(SM)
    release(SM)


@triton.jit
def prefetch(pointers, size, SM: tl.constexpr):
    """Ask L2 for `size` bytes at each pointer. Both are multiples of 16, and a size may be 0.

    Pass a pointer for every thread, or several threads will ask for the same bytes.
    """
    if SM >= 90:
        tl.inline_asm_elementwise(
            """{ .reg .pred p; setp.gt.s32 p, $2, 0;
                 @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }""",
            "=r,l,r",
            [pointers.to(tl.int64), size],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def touch(pointers, SM: tl.constexpr):
    """Ask L2 for the line at each pointer."""
    if SM >= 90:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32,
            is_pure=False, pack=1,
        )  # fmt: skip

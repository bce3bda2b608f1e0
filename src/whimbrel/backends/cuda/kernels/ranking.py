"""Floats as integers of the same order, which gives ties and NaN a definite place."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-(2**63))
"""Below every key."""


@triton.jit
def ordinal(x):
    """Float32 → an int32 that sorts in the same order."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def from_ordinal(bits):
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def key(x, index):
    """An int64 that is larger for a larger `x`, and then for a lower index."""
    return ordinal(x).to(tl.int64) << 32 | (0x7FFFFFFF - index).to(tl.int64)


@triton.jit
def index_of(keys):
    return 0x7FFFFFFF - keys.to(tl.int32)


@triton.jit
def value_of(keys):
    return from_ordinal((keys >> 32).to(tl.int32))


@triton.jit
def take_best(ordinals, index):
    """The lowest index that has the highest ordinal, and the ordinals with the lowest there."""
    best = tl.min(tl.where(ordinals == tl.max(ordinals), index, 2**30))
    return best, tl.where(index == best, -(2**31), ordinals)

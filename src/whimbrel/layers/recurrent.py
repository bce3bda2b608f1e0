"""What recurrent mixers share: their state caches, their convolution and their decay."""

import math
from collections.abc import Iterable

import numpy as np

from whimbrel.core.cache import CacheSpec
from whimbrel.layers.scope import Cache, Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.recurrent import Convolution, Decay
from whimbrel.ops.tensor import Array, Tensor


class RecurrentShape:
    """Marks the shape of a mixer that has state, so that a config alone tells of it."""


def declare_state(scope: Scope, *shape: int) -> Cache:
    """Declare a cache that holds float32 `shape` for each request."""
    return scope.declare_cache(CacheSpec((math.prod(shape),), "float32", kind="state"))


def shard_rows(parts: Iterable[tuple[int, slice]]) -> slice | Array:
    """List a rank's rows of a fused tensor, given each part's length and the rank's span of it.

    All rows come as a slice, which selects them without a copy.
    """
    rows, start = [], 0
    for length, own in parts:
        rows.append(np.arange(start, start + length)[own])
        start += length
    return slice(0, start) if sum(map(len, rows)) == start else np.concatenate(rows)


def load_decay(
    scope: Scope, heads: int, own: slice, limits: tuple[float, float] = (0.0, math.inf)
) -> Decay:
    """Load `A_log` and `dt_bias` for the heads `own`."""
    rate, bias = np.exp((scope / "A_log").array(heads)), (scope / "dt_bias").array(heads)
    return Decay(scope.ops.upload(rate[own]), scope.ops.upload(bias[own]), limits)


class CausalConv:
    """A causal depthwise convolution over the channels `own`, with its state cache."""

    def __init__(
        self, scope: Scope, channels: int, taps: int, own: slice | Array, *, bias: bool, silu: bool
    ) -> None:
        self._ops = ops = scope.ops
        weight = np.ascontiguousarray((scope / "weight").array(channels, 1, taps)[own, 0].T)
        shift = ops.upload((scope / "bias").array(channels)[own]) if bias else None
        self._conv = Convolution(ops.upload(weight), shift, silu)
        self._state = declare_state(scope, taps - 1, weight.shape[1])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Convolve `[tokens, own]` → the same."""
        state = self._state
        return self._ops.recurrent.causal_conv(x, self._conv, state.storage, state.view(batch))

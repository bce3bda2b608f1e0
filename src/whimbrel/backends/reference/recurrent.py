"""Recurrent layers' ops in NumPy, a token at a time."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from whimbrel.ops.batch import Batch
from whimbrel.ops.recurrent import L2_EPS, Convolution, Decay, RecurrentOps
from whimbrel.ops.tensor import Array

Step = Callable[[int, Array], tuple[Array, Array]]
"""Takes a row's index and the state before it. Returns the row's output and the state after it."""


class ReferenceRecurrent(RecurrentOps):
    def causal_conv(
        self, x: Array, conv: Convolution, state: Array, batch: Batch, keep: Array | None = None
    ) -> Array:
        def step(t: int, earlier: Array) -> tuple[Array, Array]:
            window = np.concatenate([earlier.reshape(-1, x.shape[1]), x[t : t + 1]])
            return (window * conv.weight).sum(axis=0), window[1:]

        y = _scan(step, x, state, batch, keep) + (0 if conv.bias is None else conv.bias)
        return y * _sigmoid(y) if conv.silu else y

    def gated_delta_rule(
        self,
        q: Array,
        k: Array,
        v: Array,
        dt: Array,
        beta: Array,
        decay: Decay,
        state: Array,
        batch: Batch,
        keep: Array | None = None,
    ) -> Array:
        q, k = (_per_head(x / np.sqrt(np.square(x).sum(2)[..., None] + L2_EPS), v) for x in (q, k))
        fade, gain = _fade(dt, decay)[0], _sigmoid(beta)[..., None, None]

        def step(t: int, s: Array) -> tuple[Array, Array]:
            s = s.reshape(*v.shape[1:], -1) * fade[t]
            s += gain[t] * (v[t, ..., None] - s @ k[t]) * k[t].mT
            return (s @ q[t])[..., 0] * k.shape[2] ** -0.5, s

        return _scan(step, v, state, batch, keep)

    def selective_scan(
        self,
        q: Array,
        k: Array,
        v: Array,
        dt: Array,
        skip: Array,
        decay: Decay,
        state: Array,
        batch: Batch,
        keep: Array | None = None,
    ) -> Array:
        q, k, (fade, delta) = _per_head(q, v), _per_head(k, v), _fade(dt, decay)

        def step(t: int, s: Array) -> tuple[Array, Array]:
            s = s.reshape(*v.shape[1:], -1) * fade[t] + delta[t] * v[t, ..., None] * k[t].mT
            return (s @ q[t])[..., 0] + skip[:, None] * v[t], s

        return _scan(step, v, state, batch, keep)


def _scan(step: Step, like: Array, state: Array, batch: Batch, keep: Array | None) -> Array:
    """Run `step` over each request's rows, and return outputs of the shape of `like`."""
    out = np.empty(like.shape, np.float32)
    for request, (begin, end) in enumerate(pairwise(batch.query_starts)):
        page = state[batch.pages[batch.page_starts[request]], 0]
        current = page.copy() if batch.key_lengths[request] > end - begin else np.zeros_like(page)
        kept = end if keep is None else begin + keep[request]
        for t in range(begin, end):
            out[t], current = step(t, current)
            if t + 1 == kept:
                page[:] = current.ravel()
    return out


def _per_head(x: Array, v: Array) -> Array:
    """`[tokens, key_heads, key_dim]` → columns `[tokens, heads, key_dim, 1]`."""
    return np.repeat(x, v.shape[1] // x.shape[1], axis=1)[..., None]


def _fade(dt: Array, decay: Decay) -> tuple[Array, Array]:
    """The state's factor and Δ, each `[tokens, heads, 1, 1]`."""
    delta = np.logaddexp(0, dt + decay.bias).clip(*decay.limits)
    return np.exp(-decay.rate * delta)[..., None, None], delta[..., None, None]


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result

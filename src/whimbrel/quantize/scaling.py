"""Activation-aware scaling, the idea of AWQ.

Multiplying a column of weights and dividing its input by the same number changes nothing in
float, but makes that column's rounding error smaller and the rest of its group's larger.
"""

from collections.abc import Sequence

import numpy as np

from whimbrel.ops.tensor import Array

_EXPONENTS = np.linspace(0, 1, 11)
_SAMPLED_ROWS = 1024
_LARGEST_SCALE = 32.0  # and its inverse the smallest, which keeps scaled tensors within float16


def choose_scales(
    matrices: Sequence[Array], weights: Array, group_size: int, sources: Array | None = None
) -> Array:
    """Choose a scale for each column of `matrices`, which share an input.

    `weights` is the cost of a squared error in each column. If several columns come from one
    output of the layer before, `sources` gives that output for each, and they get one scale.
    """
    stride = -(-sum(map(len, matrices)) // _SAMPLED_ROWS)
    sample = np.concatenate([matrix[::stride] for matrix in matrices]).T.copy()  # [columns, rows]
    sources = np.arange(len(weights)) if sources is None else sources

    def log_size(squares: Array) -> Array:
        pooled = np.bincount(sources, squares)[sources]
        logs = np.log(pooled + 1e-6 * pooled.mean() + 1e-30) / 2
        centred: Array = logs - logs.mean()
        return centred

    def error(scales: Array) -> float:
        """Estimate the output error, taking rounding errors as uniform within a group's step."""
        groups = (sample * scales[:, None]).reshape(-1, group_size, sample.shape[1])
        ranges = np.maximum(groups.max(axis=1), 0) - np.minimum(groups.min(axis=1), 0)
        costs = (weights / np.square(scales)).reshape(-1, group_size).sum(axis=1)
        return float(costs @ np.square(ranges).sum(axis=1))

    inputs, columns = log_size(weights), log_size(np.square(sample).mean(axis=1))
    candidates = (
        np.exp(alpha * inputs - beta * columns)
        .clip(1 / _LARGEST_SCALE, _LARGEST_SCALE)
        .astype(np.float32)
        for alpha in _EXPONENTS
        for beta in (0, 0.5)
    )
    best: Array = min(candidates, key=error)
    return best

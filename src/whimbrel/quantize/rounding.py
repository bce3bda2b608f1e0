"""Rounds a matrix to 4 bits so that its outputs, not its weights, change least.

With `H = XᵀX = L·Lᵀ`, a change `E` of the weights changes the outputs by `‖E·L‖²`. `L` is
triangular, so columns can be rounded from last to first, each making up for the errors of those
before it (as in GPTQ). What remains of column k's error is weighted by `L[k, k]²`.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from whimbrel.ops.tensor import Array

TOP_CODE = 15
_CLIPS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.79, 0.72)  # shares of a group's range to try
_BLOCK = 64  # columns between two updates of those still to come
_CLIP_VALUES = 1 << 17  # searched at a time, to stay in the cache
_HALF = np.finfo(np.float16)


@dataclass(frozen=True)
class Sensitivity:
    """How much an error in each column changes the outputs: the Hessian's Cholesky factor."""

    order: Array  # [columns]: the weakest input first, which is rounded last
    factor: Array  # [columns, columns]: L, in that order

    @classmethod
    def of(cls, hessian: Array, tokens: int) -> Self:
        """Damp and factor `hessian`, which is `XᵀX` over `tokens` rows."""
        power = np.diagonal(hessian)
        order = np.argsort(power, kind="stable")
        # Correlations seen on few tokens are largely chance, so they are trusted less.
        trust = 1 - max(len(order) / (len(order) + 4 * tokens), 0.01)
        damped = hessian.take(order, axis=0).take(order, axis=1) * np.float32(trust)
        # The median, since a few inputs are thousands of times larger than the rest.
        np.fill_diagonal(damped, power[order] + (0.01 * np.median(power) or power.mean() or 1))
        return cls(order, np.linalg.cholesky(damped))

    @property
    def weights(self) -> Array:
        """The cost of a squared error in each column, after the others' compensation."""
        weights: Array = np.square(np.diagonal(self.factor))[np.argsort(self.order)]
        return weights

    def scaled(self, scales: Array) -> Self:
        """The sensitivity after the input is divided by `scales`."""
        return type(self)(self.order, self.factor / scales[self.order, None])


class Rounded(NamedTuple):
    codes: Array  # [rows, columns], uint8
    zeros: Array  # [rows, groups], uint8
    scales: Array  # [rows, groups], float16


def round_matrix(values: Array, sensitivity: Sensitivity, group_size: int) -> Rounded:
    """Round float32 `[rows, columns]` to 4 bits, with clipping and error compensation."""
    weights, height = sensitivity.weights, max(_CLIP_VALUES // values.shape[1], 1)
    grids = [
        _clipped_grid(values[top : top + height], weights, group_size)
        for top in range(0, len(values), height)
    ]
    steps, zeros = (np.concatenate(part) for part in zip(*grids, strict=True))
    codes = _compensated_codes(values, sensitivity, steps.T.copy(), zeros.T.copy(), group_size)
    return Rounded(codes, zeros.astype(np.uint8), steps.astype(np.float16))


def _clipped_grid(values: Array, weights: Array, group_size: int) -> tuple[Array, Array]:
    """Choose each group's step and zero point, by searching for the best clipping of its range."""
    groups = values.reshape(len(values), -1, group_size).transpose(1, 2, 0).copy()
    weights = weights.reshape(-1, 1, group_size)
    low = np.minimum(groups.min(axis=1, keepdims=True), 0)  # [groups, 1, rows]
    high = np.maximum(groups.max(axis=1, keepdims=True), 0)
    tried = []
    for share in _CLIPS:
        step = np.clip((high - low) * (share / TOP_CODE), _HALF.smallest_subnormal, _HALF.max)
        step = step.astype(np.float16).astype(np.float32)
        zero = np.clip(np.rint(-low * share / step), 0, TOP_CODE)
        exact = groups / step + zero
        exact -= np.rint(exact).clip(0, TOP_CODE)
        tried.append((weights @ np.square(exact) * np.square(step), step, zero))
    errors, steps, zeros = (np.concatenate(part, axis=1) for part in zip(*tried, strict=True))
    best = errors.argmin(axis=1, keepdims=True)
    return np.take_along_axis(steps, best, 1)[:, 0].T, np.take_along_axis(zeros, best, 1)[:, 0].T


def _compensated_codes(
    values: Array, sensitivity: Sensitivity, steps: Array, zeros: Array, group_size: int
) -> Array:
    """Round a column at a time, feeding each one's error into those still to come.

    `steps` and `zeros` are `[groups, rows]`, and fixed, so the columns may come in any order.
    """
    order = sensitivity.order
    feedback = (sensitivity.factor / np.diagonal(sensitivity.factor)).T
    errors = values.T[order].copy()  # a column's values until it is rounded, then its error
    codes = np.empty(errors.shape, np.uint8)
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = errors[start:end] + feedback[start:end, end:] @ errors[end:]
        for k in reversed(range(start, end)):
            group = order[k] // group_size
            target = targets[k - start] + feedback[k, k + 1 : end] @ errors[k + 1 : end]
            code = np.rint(target / steps[group] + zeros[group]).clip(0, TOP_CODE)
            codes[order[k]] = code
            errors[k] -= (code - zeros[group]) * steps[group]
    return codes.T

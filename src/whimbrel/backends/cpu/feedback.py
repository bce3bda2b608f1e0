"""Rounds a matrix to 4 bits for the inputs that it gets: with scales, a rotation and feedback.

Inputs are multiplied by a scale for each column, and each block of them is mixed by a Hadamard
matrix. The weights get the inverse, which leaves the product as it was but no outliers on either
side. `csrc/ops/linear/feedback.h` describes the rounding.

Long sums go through our own kernels, since those of a BLAS may depend on its thread count.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from whimbrel import _native
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.deferred import calibrated_weight
from whimbrel.ops.tensor import BFLOAT16, Array
from whimbrel.ops.weights import GroupedInt

_RANK = 64  # of the inputs' correlations that are kept
_ITERATIONS = 2  # of the search for the inputs' strongest directions
# The share of a group's range that each grid spans, and of a step by which it is moved.
_GRIDS = np.array([[1, 0], [0.94, 0.25], [0.94, -0.25], [0.88, 0]], np.float32)
_TRUST = 0.75  # in the sample's correlations, of which some are chance
_FLOOR = 0.003  # under each column's mean square, over the mean of all
_WEIGHT_ROWS = 256  # of each part, from which the sizes of its columns are estimated
# A column's scale has these powers of the mean squares of its inputs and of its weights. Without
# feedback, 1/4 and -1/4 would be best. With perfect feedback, 0 and -1/2 would.
_INPUT_EXPONENT, _WEIGHT_EXPONENT = 1 / 8, -3 / 8


class Rounder:
    """Rounds `parts` `[rows, columns]`, which share the inputs `x` `[tokens, columns]`.

    `importance` `[tokens]` weighs the squared error of each token's outputs.
    """

    def __init__(
        self, cpu: _native.Cpu, parts: Sequence[Array], x: Array, importance: Array
    ) -> None:
        self._cpu = cpu
        with np.errstate(all="ignore"):  # the kernel refuses weights that are not finite
            power = np.einsum("t,tk,tk->k", importance, x, x)
            if not 0 < (mean := power.mean()) < np.inf:  # the sample says nothing
                x, importance = np.zeros_like(x, shape=(1, len(power))), np.ones(1, np.float32)
                power, mean = np.ones_like(power), 1
            importance, power = importance / mean, power / mean + _FLOOR
            factor = _TRUST**0.5 * self._strongest_directions(x, np.sqrt(importance), power)
            rest = np.maximum(power - np.einsum("kr,kr->k", factor, factor), (1 - _TRUST) * power)

            # The transform makes a block eight times as long, on both sides.
            self.input_scales = (_signs(len(power)) / 8 / _scales(power, parts)).astype(BFLOAT16)
            shrink = 8 * self.input_scales.astype(np.float32)
            self._column_scales: Array = 1 / (8 * shrink)
            self._plan = cpu.plan_feedback(rest * np.square(shrink), factor * shrink[:, None])

    def __call__(self, part: Array) -> GroupedInt:
        source, element = np.ascontiguousarray(part), _native.Element[part.dtype.name]
        try:
            codes, scales, offsets, units = self._cpu.round_with_feedback(
                source.view(np.uint8), element, self._column_scales, self._plan, _GRIDS
            )
        except ValueError as error:
            raise CheckpointError(
                f"cannot round a matrix of {part.shape} to int4: {error}"
            ) from error
        return calibrated_weight(codes, scales, offsets, units)

    def _strongest_directions(self, x: Array, weights: Array, power: Array) -> Array:
        """Find `U` `[columns, rank]`, such that `U·Uᵀ` has most of the inputs' correlations."""
        cpu = self._cpu
        factor: Array = np.sqrt(power)[:, None] * _signs(len(power), _RANK)
        for _ in range(_ITERATIONS):
            relative: Array = factor / power[:, None]
            basis = cpu.thin_product(x, relative) * weights[:, None]
            cpu.orthonormalize(basis)
            factor = cpu.thin_product(x.T, basis * weights[:, None])
        return factor


def _scales(power: Array, parts: Sequence[Array]) -> Array:
    """What each column's weights are multiplied by: more if its inputs are large, or they small."""
    sizes = np.zeros_like(power)
    for part in parts:
        rows = part[:: -(-len(part) // _WEIGHT_ROWS)].astype(np.float32)
        sizes += np.einsum("nk,nk->k", rows, rows) * np.float32(len(part) / len(rows))
    sizes = sizes / (sizes.mean() or 1) + _FLOOR
    return np.asarray(power**_INPUT_EXPONENT * sizes**_WEIGHT_EXPONENT, np.float32)


@cache
def _signs(*shape: int) -> Array:
    """Fixed random signs."""
    bits = np.random.PCG64(0).random_raw(shape) & np.uint64(1)
    return np.where(bits, np.float32(1), np.float32(-1))

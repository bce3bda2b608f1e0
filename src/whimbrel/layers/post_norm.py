"""The norm after a branch, whose result is both the residual and the next branch's input."""

from dataclasses import dataclass, replace

import numpy as np

from whimbrel.layers.scope import NormKind, Scope
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.ops.weights import Dense, Weight

_MOST = 16  # times the usual scale, or so many times less


@dataclass(frozen=True, kw_only=True)
class _ScaledScope(Scope):
    """Multiplies the columns of each `matrix`. Output projections read `columns`, and stay."""

    scales: Array

    def matrix(
        self, rows: int, columns: int, *, bias: bool = False, outputs: slice | Array | None = None
    ) -> Weight:
        weight = super().matrix(rows, columns, bias=bias, outputs=outputs)
        return Dense(weight.dequantize() * self.scales, weight.bias)


class PostNorm:
    """Adds a branch's output to the residual, and normalises the sum."""

    def __init__(self, scope: Scope, width: int, kind: NormKind) -> None:
        self._scope, self._ops, self._width = scope, scope.ops, width
        self.norm = scope.norm(width, kind)
        self._smoothed: Norm | None = None

    def smooth(self, branch: Scope, weight: Weight) -> Scope:
        """Even out the next branch's inputs for int8, and return the scope to load it from.

        BERT's special tokens are huge in a channel or two, which spoils the rounding of the others.
        `weight`, which reads them, is small there. So each input is divided by its gain over its
        column's length, and the columns are multiplied by the same.
        """
        gain, bias = ((self._scope / name).array(self._width) for name in ("weight", "bias"))
        scales = (np.abs(gain) + 1e-6) / (np.linalg.norm(weight.dequantize(), axis=0) + 1e-6)
        scales = np.clip(scales / np.median(scales), 1 / _MOST, _MOST)
        upload = self._ops.upload
        self._smoothed = replace(
            self.norm, weight=upload(gain / scales), bias=upload(bias / scales)
        )
        return _ScaledScope(**vars(branch), scales=scales)

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next input and the next residual, all `[tokens, width]`."""
        ops = self._ops.norm
        normed = ops.add_rms_norm(x, residual, self.norm)
        return ops.rms_norm(residual, self._smoothed) if self._smoothed else normed, normed

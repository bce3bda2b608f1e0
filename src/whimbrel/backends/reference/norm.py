"""RMSNorm and LayerNorm in NumPy."""

import numpy as np

from whimbrel.ops.norm import Norm, NormOps
from whimbrel.ops.tensor import Array


class ReferenceNorm(NormOps):
    def rms_norm(self, x: Array, norm: Norm) -> Array:
        groups = x.reshape(*x.shape[:-1], *norm.weight.shape)
        if norm.centered:
            groups = groups - groups.mean(axis=-1, keepdims=True)
        mean_square = np.mean(np.square(groups), axis=-1, keepdims=True)
        normed: Array = groups / np.sqrt(mean_square + norm.eps) * norm.weight
        return (normed if norm.bias is None else normed + norm.bias).reshape(x.shape)

    def add_rms_norm(self, x: Array, residual: Array, norm: Norm, scale: float = 1.0) -> Array:
        residual += x * scale
        return self.rms_norm(residual, norm)

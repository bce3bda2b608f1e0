"""RMSNorm and LayerNorm on the C++ kernels."""

from dataclasses import dataclass

from whimbrel import _native
from whimbrel.ops.norm import Norm, NormOps
from whimbrel.ops.tensor import Array


@dataclass
class CpuNorm(NormOps):
    native: _native.Cpu

    def rms_norm(self, x: Array, norm: Norm) -> Array:
        return self.native.norm(x, None, norm, 1.0)

    def add_rms_norm(self, x: Array, residual: Array, norm: Norm, scale: float = 1.0) -> Array:
        return self.native.norm(x, residual, norm, scale)

"""RMSNorm and LayerNorm in PyTorch."""

from torch import Tensor

from whimbrel.backends.pytorch.context import TorchOps
from whimbrel.ops.norm import Norm, NormOps


class TorchNorm(TorchOps, NormOps):
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return normalize(x, norm).to(x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        residual.copy_(x.float() * scale + residual)
        return self.rms_norm(residual, norm)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """Apply `norm` over the last axis of `x`, and return float32."""
    groups = x.float().reshape(*x.shape[:-1], *norm.weight.shape)
    if norm.centered:
        groups = groups - groups.mean(-1, keepdim=True)
    normed: Tensor = groups / (groups.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    normed *= norm.weight
    if norm.bias is not None:
        normed += norm.bias
    return normed.reshape(x.shape)

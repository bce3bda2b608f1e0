"""RMSNorm and LayerNorm in PyTorch."""

from torch import Tensor
from torch.nn.functional import rms_norm

from whimbrel.backends.pytorch.context import TorchOps
from whimbrel.ops.norm import Norm, NormOps


class TorchNorm(TorchOps, NormOps):
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return normalize(x, norm).to(x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        residual += x if scale == 1 else x.float() * scale
        return self.rms_norm(residual, norm)


def is_plain(norm: Norm) -> bool:
    """Whether this is one RMSNorm over the whole row, with no bias."""
    return norm.weight.ndim == 1 and not norm.centered and norm.bias is None


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """Apply `norm` over the last axis of `x`, and return float32."""
    if is_plain(norm):
        return rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)
    groups = x.float().reshape(*x.shape[:-1], *norm.weight.shape)
    if norm.centered:
        groups = groups - groups.mean(-1, keepdim=True)
    normed: Tensor = groups / (groups.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    normed *= norm.weight
    if norm.bias is not None:
        normed += norm.bias
    return normed.reshape(x.shape)

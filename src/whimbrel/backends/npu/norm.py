"""RMSNorm through `torch_npu`."""

from dataclasses import dataclass

import torch_npu
from torch import Tensor

from whimbrel.backends.npu.limits import Limit, Limits
from whimbrel.backends.pytorch.norm import TorchNorm, is_plain
from whimbrel.ops.norm import Norm


@dataclass
class NpuNorm(TorchNorm):
    limits: Limits

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        if not self._fuses(x, norm):
            return super().rms_norm(x, norm)
        normed: Tensor = torch_npu.npu_rms_norm(x, norm.weight, norm.eps)[0]
        return normed

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        if not self._fuses(x, norm):
            return super().add_rms_norm(x, residual, norm, scale)
        # Unlike `npu_rms_norm`, this op takes no float32 weight with 16-bit rows.
        term, weight = (each.to(residual.dtype) for each in (x, norm.weight))
        term = term if scale == 1 else term * scale
        normed: Tensor
        normed, _, total = torch_npu.npu_add_rms_norm(term, residual, weight, norm.eps)
        residual.copy_(total)
        return normed

    def _fuses(self, x: Tensor, norm: Norm) -> bool:
        limit = Limit.LAYER_NORM if norm.centered else Limit.NORM_GROUPS
        return self.limits.allow({limit: not is_plain(norm)}) and len(x) > 0

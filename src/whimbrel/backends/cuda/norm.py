"""RMSNorm and LayerNorm on a GPU. Arithmetic is float32, rounded once."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels import pdl
from whimbrel.ops.norm import Norm, NormOps

_LEAST_BLOCK = 2048  # values; with fewer, starting the blocks takes longer than their work


@dataclass
class CudaNorm(NormOps):
    gpu: Gpu

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _launch(self.gpu, x, None, norm, 1.0)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        return _launch(self.gpu, x, residual, norm, scale)


def _launch(gpu: Gpu, x: Tensor, residual: Tensor | None, norm: Norm, scale: float) -> Tensor:
    out, width = gpu.empty(*x.shape, dtype=x.dtype), norm.weight.shape[-1]
    if norm.weight.numel() != x.shape[1]:
        raise ValueError(f"a norm of {norm.weight.numel()} weights for rows of {x.shape[1]}")
    groups, block = x.shape[1] // width, max(power_of_two(width), 32)
    together = min(power_of_two(groups), max(_LEAST_BLOCK // block, 1))
    gpu.launch(
        rms_norm, (len(x), blocks(groups, together)), x, residual, norm.weight, norm.bias, out,
        x.stride(0), 0 if residual is None else residual.stride(0), groups, width,
        float(norm.eps), float(scale), norm.centered, together, block,
        num_warps=min(max(together * block // 256, 1), 8),
    )  # fmt: skip
    return out


@triton.jit
def rms_norm(
    x, residual, weight, bias, out, x_stride, residual_stride, groups, width, eps, scale,
    CENTERED: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Normalise some groups of `width` columns of one row, each by itself.

    With a residual, adds `scale · x` to it and normalises the rounded sum, as transformers does.
    """
    pdl.release(SM)
    # Backwards: L2 still has the last rows of the product before, and the next wants the first.
    row = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    group = tl.program_id(1) * BLOCK_G + tl.arange(0, BLOCK_G)[:, None]
    i, inside = group * width + column, (group < groups) & (column < width)
    gain = tl.load(weight + i, inside)
    pdl.wait(SM)
    values = tl.load(x + row * x_stride + i, inside, 0.0).to(tl.float32)
    if residual is not None:
        residual += row * residual_stride + i
        values = values * scale + tl.load(residual, inside, 0.0).to(tl.float32)
        rounded = values.to(residual.dtype.element_ty)
        tl.store(residual, rounded, inside)
        values = rounded.to(tl.float32)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps) * gain
    if bias is not None:
        values += tl.load(bias + i, inside)
    tl.store(out + row * groups * width + i, values, inside)

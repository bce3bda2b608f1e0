"""Chooses and launches the kernel that multiplies by a matrix."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from whimbrel.backends.cuda import dispatch, tuning
from whimbrel.backends.cuda.activation import launch_gate
from whimbrel.backends.cuda.deferred import floats_on_host, pack
from whimbrel.backends.cuda.gpu import Gpu, blocks
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.linear import gemv
from whimbrel.backends.cuda.linear.kernels import products, weights
from whimbrel.backends.cuda.linear.rotation import rotate
from whimbrel.backends.cuda.linear.routes import UNROUTED, Routes
from whimbrel.backends.cuda.linear.staging import stage_inputs
from whimbrel.backends.cuda.moe.grouping import group_by_expert
from whimbrel.backends.cuda.packing import PANEL, Matrix
from whimbrel.backends.cuda.tensor import PIECE, pieces
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import Activation
from whimbrel.ops.deferred import DeferredRounding
from whimbrel.ops.linear import LinearOps
from whimbrel.ops.weights import Weight

_MANY_ROWS = 30_000


@dataclass
class CudaLinear(LinearOps):
    gpu: Gpu
    dtype: torch.dtype
    deferred: DeferredRounding = field(default_factory=DeferredRounding, kw_only=True)

    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Matrix:
        return pack(self.gpu, self.dtype, self.deferred, 1, [parts], quantization)

    def pack_stack(
        self,
        count: int,
        matrices: Iterable[Sequence[Weight]],
        *,
        quantization: Quantization | None = None,
    ) -> Matrix:
        return pack(self.gpu, self.dtype, self.deferred, count, matrices, quantization)

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        rows = expand(self.gpu, table, self.dtype, tokens, scale)
        order = table.input_order
        return reorder(self.gpu, rows, None if order is None else order.argsort())

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        self._calibrate(x, weight)
        return project(self.gpu, x, weight)

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        self._calibrate(x, weight)
        return project(self.gpu, x, weight, activation)

    def logits(
        self, x: Tensor, weight: Matrix, scale: float = 1.0, soft_cap: float | None = None
    ) -> Tensor:
        self._calibrate(x, weight)
        x, out = inputs_for(self.gpu, x, weight), self.gpu.empty(len(x), weight.rows)
        rule = choose_kernel(self.gpu, "linear", len(x), x, [weight])
        multiply(self.gpu, rule, x, weight, out, Epilogue(None, float(scale), soft_cap or None))
        return out

    def grouped_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        self._calibrate(x, weight)
        if weight.format != "dense":
            groups = range(weight.experts)
            return torch.stack([project(self.gpu, x[:, g], weight.one(g)) for g in groups], 1)
        out = self.gpu.empty(*x.shape[:2], weight.rows, dtype=x.dtype)
        if self.gpu.deterministic:  # cuBLAS chooses its order of summing by the sizes
            ids = torch.arange(weight.experts, dtype=torch.int32, device=x.device).repeat(len(x))
            tile = tuning.fixed_gemm_tile(self.gpu, weight, len(x), x.itemsize)
            tiles = group_by_expert(self.gpu, ids, weight.experts, tile.tokens)
            gemm(self.gpu, x.contiguous().flatten(0, 1), weight, out, tile, Epilogue(), tiles)
        else:
            torch.bmm(x.transpose(0, 1), weight.values.mT, out=out.transpose(0, 1))
        return out

    def _calibrate(self, x: Tensor, weight: Matrix) -> None:
        """Round `weight` for `x`, if that is the sample which it waits for."""
        if self.deferred.awaits(weight):
            self.deferred.calibrate_linear(weight, floats_on_host(x))


def project(gpu: Gpu, x: Tensor, weight: Matrix, activation: Activation | None = None) -> Tensor:
    """`x` `[tokens, columns]` times `weight`, which is gated if there is an activation."""
    x, weight = inputs_for(gpu, x, weight), weight.paired(x.dtype)
    is_bare = activation is None and x.dtype == torch.bfloat16
    facts = {"plain_output": True, "bare_bfloat16": is_bare, "row_scales": weight.has_row_scales}
    rule = choose_kernel(gpu, "linear", len(x), x, [weight], **facts)
    if rule.kernel not in ("cublas", "cublas_fp8"):
        out = gpu.empty(len(x), weight.rows // (2 if activation else 1), dtype=x.dtype)
        multiply(gpu, rule, x, weight, out, Epilogue(activation))
        return out
    bias = None if weight.bias is None else weight.bias[0].to(x.dtype)
    if rule.kernel == "cublas_fp8":
        codes, scales = stage_inputs(gpu, x, fp8=True)
        assert scales is not None and weight.scales is not None
        a, b = codes.view(torch.float8_e4m3fn), weight.values[0].view(torch.float8_e4m3fn).T
        return torch._scaled_mm(
            a, b, scales[:, None], weight.scales[0, :1], bias, out_dtype=x.dtype,
            use_fast_accum=True,  # within the tensor cores, as Hopper's GEMM sums such weights
        )  # fmt: skip
    dense = weight.values[0] if weight.format == "dense" else expand(gpu, weight, x.dtype)
    y = torch.nn.functional.linear(x, dense, bias)
    if activation is None:
        return y
    gate, up = y.chunk(2, dim=1)
    return launch_gate(gpu, gate, up, activation)


def expand(
    gpu: Gpu, weight: Matrix, dtype: torch.dtype, ids: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """Dequantise all the weights, or rows `ids` times `scale`. Columns keep their stored order."""
    count, height = (weight.rows, 32) if ids is None else (len(ids), 4)
    step = 2 * PANEL if weight.width % (2 * PANEL) == 0 else PANEL
    out = gpu.empty(count, weight.columns, dtype=dtype)
    gpu.launch(
        weights.expand_rows, (blocks(count, height) * blocks(weight.width, step),),
        weight.values, weight.scales, weight.offsets, weight.outer_scales, ids, out,
        count, weight.rows, weight.columns, weight.width, float(scale),
        weight.format, weight.group, weight.levels, height, step,
    )  # fmt: skip
    return out


def inputs_for(
    gpu: Gpu, x: Tensor, weight: Matrix, experts: Tensor | None = None, share: int = 1
) -> Tensor:
    """`x` as `weight` takes it: rotated, permuted, or as it is.

    If it changes, row `m` is `x[m // share]` as `experts[m]` takes it.
    """
    if weight.input_scales is not None:
        return rotate(gpu, x, weight.input_scales, experts, share)
    return reorder(gpu, x, weight.input_order, experts, share)


def reorder(
    gpu: Gpu, x: Tensor, orders: Tensor | None, experts: Tensor | None = None, share: int = 1
) -> Tensor:
    """Permute the columns of `x` by the input `orders` of weights, with `share` copies of a row."""
    if orders is None:
        return x
    out, grid = pieces(gpu, len(x) * share, x)
    sizes = x.stride(0), x.shape[1]
    gpu.launch(products.reorder, grid, x, orders, experts, out, *sizes, share, PIECE)
    return out


def choose_kernel(
    gpu: Gpu, op: dispatch.Op, rows: int, x: Tensor, matrices: Sequence[Matrix], **facts: bool
) -> dispatch.Rule:
    """The rule for multiplying by all of `matrices`, the first of which takes `x`."""
    is_aligned = x.itemsize == 2 and x.data_ptr() % 16 == x.stride(0) % 8 == 0
    group = min(weight.group for weight in matrices)
    return dispatch.choose(
        gpu,
        op,
        rows,
        [weight.format for weight in matrices],
        aligned=is_aligned and all(weight.columns % 8 == 0 for weight in matrices),
        aligned_scales=all(weight.rows % 32 == 0 for weight in matrices),
        many_rows=matrices[0].rows >= _MANY_ROWS,
        group_64=group >= 64,
        group_128=group == PANEL,
        paired=all(weight.is_paired for weight in matrices),
        in_order=all(weight.input_order is None for weight in matrices),
        **facts,
    )


def rounds_inputs(gpu: Gpu, x: Tensor, weight: Matrix) -> bool:
    """Whether a product with `weight` rounds this `x` to FP8."""
    rule = choose_kernel(gpu, "linear", len(x), x, [weight])
    return rule.kernel == "hopper_gemm" and rule.tile(gpu, weight, len(x), x.itemsize).fp8_inputs


def multiply(
    gpu: Gpu,
    rule: dispatch.Rule,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    epilogue: Epilogue,
    routes: Routes = UNROUTED,
) -> None:
    """Launch the kernel of `rule`. Only a GEMV takes `routes`."""
    if not len(x):
        return
    tile = rule.tile(gpu, weight, len(x), x.itemsize)
    if rule.kernel == "gemv":
        gemv.multiply(gpu, x, weight, out, tile, epilogue, routes)
    elif rule.kernel == "gemm":
        gemm(gpu, x, weight, out, tile, epilogue)
    else:
        from whimbrel.backends.cuda.linear import hopper_gemm, hopper_gemv  # slow to import

        if rule.kernel == "hopper_gemm":
            hopper_gemm.linear(gpu, x, weight, out, tile, epilogue)
        elif rule.kernel == "hopper_skinny_gemm":
            hopper_gemv.multiply_skinny(gpu, x, weight, out, tile, epilogue)
        else:
            hopper_gemv.multiply(gpu, x, weight, out, tile, epilogue, routes)


def gemm(
    gpu: Gpu,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    tile: tuning.Tile,
    epilogue: Epilogue,
    groups: tuple[Tensor, Tensor] | None = None,
    share: int = 1,
) -> None:
    """Launch Triton's GEMM, for one matrix or, given `groups`, for a stack of experts."""
    token_tiles = len(groups[0]) if groups else blocks(len(x), tile.tokens)
    count = token_tiles * blocks(weight.rows, tile.rows) * tile.splits
    partials = gpu.empty(count if tile.splits > 1 else 0, tile.tokens, tile.rows)
    even = weight.columns % tile.columns == 0
    gpu.launch(
        products.gemm, (count,),
        x, weight.values, weight.scales, weight.offsets, weight.outer_scales, weight.bias,
        out, partials, gpu.counters, *(groups or (None, None)),
        len(x), weight.rows, weight.columns, weight.width, x.stride(0),
        tile.splits, weight.format, weight.group, weight.levels, share, epilogue,
        tile.tokens, tile.rows, tile.columns, even, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip

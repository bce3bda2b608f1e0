"""Launches the router, and the GEMMs of the experts that it chose."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from whimbrel.backends.cuda import dispatch
from whimbrel.backends.cuda.deferred import floats_on_host, pack
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.linear.ops import choose_kernel, gemm, inputs_for, multiply, project
from whimbrel.backends.cuda.linear.routes import Routes
from whimbrel.backends.cuda.moe.grouping import group_by_expert
from whimbrel.backends.cuda.moe.kernels import routing as kernels
from whimbrel.backends.cuda.packing import Matrix
from whimbrel.backends.cuda.tuning import MOST_GEMV_TERMS, Tile
from whimbrel.backends.pytorch.arrays import to_device
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import RELU2, MlpActivation
from whimbrel.ops.deferred import DeferredRounding
from whimbrel.ops.expert_inputs import ExpertInputs
from whimbrel.ops.moe import MoeOps, Routing
from whimbrel.ops.tensor import Array, on_host
from whimbrel.ops.weights import Weight

_BLOCK = 1024
_GEMV_TOKENS = 2  # so few tokens seldom share an expert


@dataclass
class CudaMoe(MoeOps):
    gpu: Gpu
    dtype: torch.dtype
    deferred: DeferredRounding = field(default_factory=DeferredRounding, kw_only=True)

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Matrix:
        return pack(self.gpu, self.dtype, self.deferred, count, experts, quantization)

    def route(
        self, logits: Tensor, routing: Routing, tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        gpu, (count, experts), top_k, groups = self.gpu, logits.shape, routing.top_k, routing.groups
        weights, ids = gpu.empty(count, top_k), gpu.empty(count, top_k, dtype=torch.int32)
        scoring = routing.normalize, routing.scoring, routing.scale
        gpu.launch(
            kernels.route, (count,), logits, routing.bias, routing.table, tokens, weights, ids,
            logits.stride(0), kernels.Rule(experts, top_k, *scoring, groups, routing.kept_groups),
            *map(power_of_two, (groups, experts // groups, top_k)), num_warps=1,
        )  # fmt: skip
        return weights, ids

    def experts(
        self,
        x: Tensor,
        gate_up: Matrix,
        down: Matrix,
        weights: Tensor,
        ids: Tensor,
        activation: MlpActivation,
        shared: Tensor | None = None,
    ) -> Tensor:
        gpu, weights, ids = self.gpu, weights.contiguous(), ids.contiguous()
        if self.deferred.awaits(gate_up, down):
            activate = partial(self._activate, gate_up, activation)
            inputs = ExpertInputs(floats_on_host(x), on_host(weights), on_host(ids), activate)
            inputs.calibrate(self.deferred, gate_up, down)
        gate_up, down = gate_up.paired(x.dtype), down.paired(x.dtype)
        out = gpu.empty(len(x), down.rows, dtype=x.dtype)
        if not len(x):
            return out
        epilogue = Epilogue(relu2=True) if activation == RELU2 else Epilogue(activation)
        rule, tiles = choose_expert_kernel(gpu, x, gate_up, down, ids.numel())
        if rule.kernel in ("gemm", "hopper_gemm"):
            terms = _grouped_terms(gpu, rule, tiles, x, gate_up, down, ids, epilogue)
        else:
            inner = gpu.empty(ids.numel(), down.columns, dtype=x.dtype)
            rows = inputs_for(gpu, x, gate_up, ids, ids.shape[1])
            multiply(gpu, rule, rows, gate_up, inner, epilogue, Routes(ids))
            inner = inputs_for(gpu, inner, down, ids)
            if ids.shape[1] <= MOST_GEMV_TERMS:
                multiply(gpu, rule, inner, down, out, Epilogue(), Routes(ids, weights, shared))
                return out
            terms = gpu.empty(ids.numel(), down.rows, dtype=x.dtype)
            multiply(gpu, rule, inner, down, terms, Epilogue(), Routes(ids))
        gpu.launch(
            kernels.combine, (len(x), blocks(down.rows, _BLOCK)), terms, weights, ids, shared, out,
            0 if shared is None else shared.stride(0), down.rows, ids.shape[1], _BLOCK,
        )  # fmt: skip
        return out

    def _activate(self, gate_up: Matrix, activation: MlpActivation, x: Array, expert: int) -> Array:
        rows, first = to_device(x, self.gpu.device).to(self.dtype), gate_up.one(expert)
        if activation == RELU2:
            return floats_on_host(project(self.gpu, rows, first).float().relu().square())
        return floats_on_host(project(self.gpu, rows, first, activation))


def choose_expert_kernel(
    gpu: Gpu, x: Tensor, gate_up: Matrix, down: Matrix, pairs: int
) -> tuple[dispatch.Rule, list[Tile]]:
    """The rule for so many pairs of a token and an expert, and a tile for each of the two GEMMs."""
    rows = 1 if len(x) <= _GEMV_TOKENS else max(blocks(pairs, down.experts), 2)
    rule = choose_kernel(gpu, "experts", rows, x, [gate_up, down])
    return rule, [rule.tile(gpu, weight, rows, x.itemsize) for weight in (gate_up, down)]


def _grouped_terms(
    gpu: Gpu,
    rule: dispatch.Rule,
    tiles: list[Tile],
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    ids: Tensor,
    epilogue: Epilogue,
) -> Tensor:
    """Run each expert on all its tokens: `[tokens, hidden]` → `[tokens · top_k, hidden]`."""
    pairs, top_k, count, (first, second) = ids.numel(), ids.shape[1], down.experts, tiles
    terms = gpu.empty(pairs, down.rows, dtype=x.dtype)
    if rule.kernel == "hopper_gemm":
        from whimbrel.backends.cuda.linear import hopper_gemm

        tile = min(first, second, key=lambda tile: tile.stages)
        groups = group_by_expert(gpu, ids, count, tile.tokens)
        hopper_gemm.experts(gpu, x, gate_up, down, terms, tile, epilogue, groups)
        return terms

    inner = gpu.empty(pairs, down.columns, dtype=x.dtype)
    groups = group_by_expert(gpu, ids, count, first.tokens)
    x = inputs_for(gpu, x, gate_up, ids, top_k)
    gemm(gpu, x, gate_up, inner, first, epilogue, groups, share=pairs // len(x))
    inner = inputs_for(gpu, inner, down, ids)
    gemm(gpu, inner, down, terms, second, Epilogue(), groups)
    return terms

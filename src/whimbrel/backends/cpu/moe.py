"""Routing and routed experts on the C++ kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from whimbrel import _native
from whimbrel.backends.cpu.activation import CpuActivation
from whimbrel.backends.cpu.deferred import DeferringPacker
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import RELU2, MlpActivation
from whimbrel.ops.expert_inputs import ExpertInputs
from whimbrel.ops.moe import MoeOps, Routing
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Weight


@dataclass
class CpuMoe(MoeOps):
    native: _native.Cpu
    packer: DeferringPacker

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> _native.Matrix:
        return self.packer.pack(count, experts, gated, quantization)

    def route(
        self, logits: Array, routing: Routing, tokens: Array | None = None
    ) -> tuple[Array, Array]:
        return self.native.route(logits, routing, tokens)

    def experts(
        self,
        x: Array,
        gate_up: _native.Matrix,
        down: _native.Matrix,
        weights: Array,
        ids: Array,
        activation: MlpActivation,
        shared: Array | None = None,
    ) -> Array:
        if self.packer.deferred.awaits(gate_up, down):
            inputs = ExpertInputs(x, weights, ids, partial(self._activate, gate_up, activation))
            inputs.calibrate(self.packer.deferred, gate_up, down)
        gated = None if activation == RELU2 else activation
        return self.native.experts(x, gate_up, down, weights, ids, gated, shared)

    def _activate(
        self, gate_up: _native.Matrix, activation: MlpActivation, x: Array, expert: int
    ) -> Array:
        first = gate_up.expert(expert)
        if activation == RELU2:
            return CpuActivation(self.native).relu2(self.native.linear(x, first, 1.0, None))
        return self.native.gated_linear(x, first, activation)

"""Routing and routed experts on the C++ kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from whimbrel import _native
from whimbrel.backends.cpu.deferred import DeferringPacker
from whimbrel.backends.cpu.expert_inputs import ExpertInputs
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import RELU2, MlpActivation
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
        if self.packer.waiting:
            inputs = ExpertInputs(self.native, x, gate_up, weights, ids, activation)
            for stack, own in (gate_up, inputs.of_gate_up), (down, inputs.of_down):
                if stack in self.packer.waiting:
                    self.packer.calibrate(stack, own)
        gated = None if activation == RELU2 else activation
        return self.native.experts(x, gate_up, down, weights, ids, gated, shared)

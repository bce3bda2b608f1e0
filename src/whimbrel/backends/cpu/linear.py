"""GEMMs and embeddings on the C++ kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from whimbrel import _native
from whimbrel.backends.cpu.deferred import DeferringPacker
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import Activation
from whimbrel.ops.linear import LinearOps
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Weight


@dataclass
class CpuLinear(LinearOps):
    native: _native.Cpu
    packer: DeferringPacker

    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> _native.Matrix:
        return self.packer.pack(1, [parts], gated, quantization)

    def pack_stack(
        self,
        count: int,
        matrices: Iterable[Sequence[Weight]],
        *,
        quantization: Quantization | None = None,
    ) -> _native.Matrix:
        return self.packer.pack(count, matrices, False, quantization)

    def embed(self, tokens: Array, table: _native.Matrix, scale: float = 1.0) -> Array:
        return self.native.embed(tokens, table, scale)

    def linear(self, x: Array, weight: _native.Matrix) -> Array:
        self._calibrate(x, weight)
        return self.native.linear(x, weight, 1.0, None)

    def gated_linear(self, x: Array, weight: _native.Matrix, activation: Activation) -> Array:
        self._calibrate(x, weight)
        return self.native.gated_linear(x, weight, activation)

    def logits(
        self, x: Array, weight: _native.Matrix, scale: float = 1.0, soft_cap: float | None = None
    ) -> Array:
        self._calibrate(x, weight)
        return self.native.linear(x, weight, scale, soft_cap)

    def grouped_linear(self, x: Array, weight: _native.Matrix) -> Array:
        self._calibrate(x, weight)
        return self.native.grouped_linear(x, weight)

    def _calibrate(self, x: Array, weight: _native.Matrix) -> None:
        """Round `weight` for `x`, if that is the sample which it waits for."""
        if self.packer.deferred.awaits(weight):
            self.packer.deferred.calibrate_linear(weight, x)

"""Recurrent layers' ops on the C++ kernels."""

from dataclasses import dataclass

from whimbrel import _native
from whimbrel.ops.batch import Batch
from whimbrel.ops.recurrent import Convolution, Decay, RecurrentOps
from whimbrel.ops.tensor import Array


@dataclass
class CpuRecurrent(RecurrentOps):
    native: _native.Cpu

    def causal_conv(
        self, x: Array, conv: Convolution, state: Array, batch: Batch, keep: Array | None = None
    ) -> Array:
        return self.native.causal_conv(x, conv, state, batch, keep)

    def gated_delta_rule(
        self,
        q: Array,
        k: Array,
        v: Array,
        dt: Array,
        beta: Array,
        decay: Decay,
        state: Array,
        batch: Batch,
        keep: Array | None = None,
    ) -> Array:
        return self.native.scan(q, k, v, dt, beta, None, decay, state, batch, keep)

    def selective_scan(
        self,
        q: Array,
        k: Array,
        v: Array,
        dt: Array,
        skip: Array,
        decay: Decay,
        state: Array,
        batch: Batch,
        keep: Array | None = None,
    ) -> Array:
        return self.native.scan(q, k, v, dt, None, skip, decay, state, batch, keep)

"""Hyper-connections on the C++ kernels."""

from dataclasses import dataclass

from whimbrel import _native
from whimbrel.ops.hyper_connection import HyperConnectionOps, Mixing
from whimbrel.ops.tensor import Array


@dataclass
class CpuHyperConnection(HyperConnectionOps):
    native: _native.Cpu

    def spread_streams(self, x: Array, count: int) -> Array:
        return self.native.spread_streams(x, count)

    def read_streams(self, streams: Array, logits: Array, mixing: Mixing) -> tuple[Array, Array]:
        return self.native.read_streams(streams, logits, mixing)

    def write_streams(self, x: Array, streams: Array, routes: Array) -> Array:
        return self.native.write_streams(x, streams, routes)

"""Sampling and logprobs on the C++ kernels."""

from dataclasses import dataclass

from whimbrel import _native
from whimbrel.ops.sampling import SamplerState, SamplingOps
from whimbrel.ops.tensor import Array


@dataclass
class CpuSampling(SamplingOps):
    native: _native.Cpu

    def fill_pending(self, tokens: Array, req_indices: Array, state: SamplerState) -> None:
        self.native.fill_pending(tokens[: len(req_indices)], req_indices, state.last_tokens)

    def sample(
        self, logits: Array, req_indices: Array, positions: Array, state: SamplerState
    ) -> Array:
        tables = state.floats, state.ints, state.bias, state.counts, state.allowed
        return self.native.sample(logits, req_indices, positions, *tables, state.last_tokens)

    def process_logits(self, logits: Array, req_indices: Array, state: SamplerState) -> Array:
        tables = state.floats, state.ints, state.bias, state.counts, state.allowed
        return self.native.process_logits(logits, req_indices, *tables)

    def logprobs(self, logits: Array, tokens: Array, top: int) -> tuple[Array, Array, Array]:
        return self.native.logprobs(logits, tokens, top)

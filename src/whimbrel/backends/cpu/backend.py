"""The CPU back end. Activations are float32 between ops, whatever `dtype` is."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from whimbrel import _native
from whimbrel.backends.cpu.isa import instruction_set
from whimbrel.backends.cpu.latent import CpuLatentOps
from whimbrel.backends.cpu.packing import Packer
from whimbrel.backends.cpu.trees import CpuTreeOps
from whimbrel.core.cache import CacheSpec
from whimbrel.core.errors import SettingsError
from whimbrel.core.host import usable_cores
from whimbrel.core.settings import Quantization
from whimbrel.ops.backend import T
from whimbrel.ops.batch import Batch
from whimbrel.ops.host import HostBackend
from whimbrel.ops.params import (
    PLAIN,
    UNSCALED,
    Activation,
    CacheScales,
    Norm,
    Rotary,
    Routing,
    Variant,
)
from whimbrel.ops.sampler import SamplerState
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Weight

Matrix = _native.Matrix


class CpuBackend(HostBackend):
    page_size = _native.PAGE_SIZE

    def __init__(
        self, dtype: DTypeLike, threads: int | None = None, isa: str | None = None
    ) -> None:
        self.dtype = np.dtype(dtype)
        self.threads, self.isa = threads or usable_cores(), isa or instruction_set()
        if self.threads > _native.MAX_THREADS:
            raise SettingsError(f"threads may be at most {_native.MAX_THREADS}, not {threads}")
        self.hardware = self.isa
        self.description = f"{self.isa}, {self.threads} thread{'s' * (self.threads > 1)}"
        self.native = _native.Cpu(self.isa, self.threads, exact=self.dtype == np.float32)
        self.packer = Packer(self.native, self.dtype)
        self._pieces: list[Callable[[], object]] | None = None  # of the recording being made

    def close(self) -> None:
        self.native.stop()

    @property
    def latent(self) -> CpuLatentOps:
        return CpuLatentOps(self.native)

    @property
    def trees(self) -> CpuTreeOps:
        return CpuTreeOps(self.native, self.host_callback)

    def scratch(self, rows: int, width: int, dtype: DTypeLike | None = None) -> Array:
        return self.native.scratch(rows, width).view(dtype or np.float32)

    def allocate_cache(self, spec: CacheSpec, pages: int) -> _native.Cache | Array:
        if len(spec.entry_shape) == 1:
            return self._allocate_rows(spec, pages)
        _, kv_heads, head_dim = spec.entry_shape
        return _native.Cache(pages, kv_heads, head_dim, _native.Element[spec.dtype])

    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Matrix:
        return self.packer.pack(1, [parts], gated, quantization)

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Matrix:
        return self.packer.pack(count, experts, gated, quantization)

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        pieces = self._pieces = []
        self.native.start_recording()
        try:
            outputs = step()
        finally:
            pieces.append(partial(self.native.replay, self.native.stop_recording()))
            self._pieces = None

        def replay(_keeps_inputs_alive: object = step) -> T:
            for piece in pieces:
                piece()
            return outputs

        return replay

    def host_callback(self, work: Callable[..., object], *tensors: Any) -> None:
        if self._pieces is None:
            work(*tensors)
        else:
            launches = self.native.cut_recording()
            self._pieces += partial(self.native.replay, launches), partial(work, *tensors)

    def embed(self, tokens: Array, table: Matrix, scale: float = 1.0) -> Array:
        return self.native.embed(tokens, table, scale)

    def rms_norm(self, x: Array, norm: Norm) -> Array:
        return self.native.norm(x, None, norm, 1.0)

    def add_rms_norm(self, x: Array, residual: Array, norm: Norm, scale: float = 1.0) -> Array:
        return self.native.norm(x, residual, norm, scale)

    def linear(self, x: Array, weight: Matrix) -> Array:
        return self.native.linear(x, weight, 1.0, None)

    def gated_linear(self, x: Array, weight: Matrix, activation: Activation) -> Array:
        return self.native.gated_linear(x, weight, activation)

    def gate(self, gate: Array, up: Array, activation: Activation) -> Array:
        return self.native.gate(gate, up, activation)

    def gelu(self, x: Array) -> Array:
        return self.native.gelu(x)

    def scale_rows(self, x: Array, factors: Array) -> Array:
        return self.native.scale_rows(x, factors)

    def add(self, x: Array, total: Array) -> None:
        self.native.add(x, total)

    def rope_store(
        self,
        q: Array,
        k: Array,
        v: Array,
        rotary: Rotary,
        cache: _native.Cache,
        batch: Batch,
        scales: CacheScales = UNSCALED,
    ) -> Array:
        self.native.rope_store(q, k, v, rotary, cache, batch, scales)
        return q

    def attention(
        self, q: Array, cache: _native.Cache, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Array:
        return self.native.attention(q, cache, batch, scale, variant)

    def route(
        self, logits: Array, routing: Routing, tokens: Array | None = None
    ) -> tuple[Array, Array]:
        return self.native.route(logits, routing, tokens)

    def experts(
        self,
        x: Array,
        gate_up: Matrix,
        down: Matrix,
        weights: Array,
        ids: Array,
        activation: Activation,
        shared: Array | None = None,
    ) -> Array:
        return self.native.experts(x, gate_up, down, weights, ids, activation, shared)

    def take_rows(self, x: Array, rows: Array) -> Array:
        return self.native.take_rows(x, rows)

    def put_rows(self, x: Array, target: Array, rows: Array | None = None) -> None:
        self.native.put_rows(x, target, rows)

    def logits(
        self, x: Array, weight: Matrix, scale: float = 1.0, soft_cap: float | None = None
    ) -> Array:
        return self.native.linear(x, weight, scale, soft_cap)

    def fill_pending(self, tokens: Array, req_indices: Array, state: SamplerState) -> None:
        self.native.fill_pending(tokens[: len(req_indices)], req_indices, state.last_tokens)

    def sample(
        self, logits: Array, req_indices: Array, positions: Array, state: SamplerState
    ) -> Array:
        tables = state.floats, state.ints, state.bias, state.counts, state.allowed
        return self.native.sample(logits, req_indices, positions, *tables, state.last_tokens)

    def logprobs(self, logits: Array, tokens: Array, top: int) -> tuple[Array, Array, Array]:
        return self.native.logprobs(logits, tokens, top)

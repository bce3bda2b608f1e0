"""The GPU back end. Activations have the model's type."""

from collections.abc import Callable, Iterable, Sequence

import torch
from numpy.typing import DTypeLike
from torch import Tensor

from whimbrel.backends.cuda import attention, linear, rowwise, sampling
from whimbrel.backends.cuda.flash import FlashInferLatent, FlashInferPrefill
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.host_experts import HostExperts
from whimbrel.backends.cuda.latent import CudaLatentOps
from whimbrel.backends.cuda.memory import DeviceBackend
from whimbrel.backends.cuda.packing import Matrix, Packer
from whimbrel.backends.cuda.trees import CudaTreeOps
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import AttentionBackend, Quantization
from whimbrel.ops.backend import Backend, RoutedOps
from whimbrel.ops.batch import Batch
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
from whimbrel.ops.weights import Weight


class CudaBackend(DeviceBackend):
    def __init__(
        self,
        dtype: DTypeLike,
        attention_backend: AttentionBackend = "auto",
        gpu: Gpu | None = None,
        host: Backend | None = None,
    ) -> None:
        """If there is a `host`, it holds and runs the routed experts."""
        super().__init__(dtype, gpu or Gpu.current())
        self._host_experts = HostExperts(self, host) if host else None
        if host:
            self.description += f", with experts on {host.description}"
            self.step_tokens = DeviceBackend.step_tokens  # a longer step would take seconds
        self._prefill = self._choose_prefill(attention_backend)
        flash = FlashInferLatent(self.gpu) if attention_backend == "flashinfer" else None
        self._latent = CudaLatentOps(self.gpu, self.page_size, flash)

    @property
    def latent(self) -> CudaLatentOps:
        return self._latent

    @property
    def trees(self) -> CudaTreeOps:
        return CudaTreeOps(self.gpu)

    @property
    def routed(self) -> RoutedOps:
        return self._host_experts or self

    def close(self) -> None:
        super().close()
        if self._host_experts:
            self._host_experts.host.close()

    def _choose_prefill(self, name: AttentionBackend) -> Callable[[Gpu, attention.Attention], None]:
        if name == "flashinfer":
            return FlashInferPrefill(self.gpu, self._dtype)
        if self.gpu.sm == 90:
            from whimbrel.backends.cuda import hopper

            return hopper.prefill
        return attention.prefill

    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Matrix:
        return self.pack_experts(1, [parts], quantization=quantization)

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Matrix:
        try:
            return Packer(self.gpu.device, self._dtype, quantization).stack(count, experts)
        except torch.OutOfMemoryError:
            loaded = torch.cuda.memory_allocated(self.gpu.device)
            raise SettingsError(
                f"the {self.gpu.name} is full after {loaded / 2**30:.1f} GiB of weights, with "
                "more to come: use a smaller model or format"
            ) from None

    def arithmetic_for(self, weight: Matrix) -> torch.dtype:
        """The type in which many tokens are multiplied by `weight`."""
        x = self.gpu.empty(self.step_tokens, 8, dtype=self._dtype)
        in_fp8 = linear.rounds_inputs(self.gpu, x, weight)
        return torch.float8_e4m3fn if in_fp8 else self._dtype

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        rows = linear.expand(self.gpu, table, self._dtype, tokens, scale)
        order = table.input_order
        return rowwise.reorder(self.gpu, rows, None if order is None else order.argsort())

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(self.gpu, x, None, norm, 1.0)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        return rowwise.rms_norm(self.gpu, x, residual, norm, scale)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return linear.linear(self.gpu, x, weight)

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        return linear.linear(self.gpu, x, weight, activation)

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return rowwise.gate(self.gpu, gate, up, activation)

    def gelu(self, x: Tensor) -> Tensor:
        return rowwise.gelu(self.gpu, x)

    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        return rowwise.scale_rows(self.gpu, x, factors)

    def add(self, x: Tensor, total: Tensor) -> None:
        rowwise.put_rows(self.gpu, x, total, None, adds=True)

    def rope_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotary: Rotary,
        cache: Tensor,
        batch: Batch,
        scales: CacheScales = UNSCALED,
    ) -> Tensor:
        rowwise.rope_store(self.gpu, q, k, v, rotary, cache, batch, scales)
        return q

    def attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Tensor:
        out = self.gpu.empty(*q.shape, dtype=q.dtype)
        work = attention.Attention(q, cache, batch, float(scale * variant.scales.key), variant, out)
        if isinstance(self._prefill, FlashInferPrefill):
            self._prefill.check(work)
        first, rest = batch.decodes, range(batch.decodes, len(batch.key_lengths))
        if first:
            attention.decode(self.gpu, work, range(first), first, 1)
        if rest and batch.max_queries <= attention.FEW_QUERIES:
            attention.decode(self.gpu, work, rest, len(q) - first, batch.max_queries)
        elif rest:
            self._prefill(self.gpu, work)
        return out

    def route(
        self, logits: Tensor, routing: Routing, tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return rowwise.route(self.gpu, logits, routing, tokens)

    def experts(
        self,
        x: Tensor,
        gate_up: Matrix,
        down: Matrix,
        weights: Tensor,
        ids: Tensor,
        activation: Activation,
        shared: Tensor | None = None,
    ) -> Tensor:
        weights, ids = weights.contiguous(), ids.contiguous()
        terms = linear.expert_terms(self.gpu, x, gate_up, down, ids, activation)
        return rowwise.combine(self.gpu, terms, weights, ids, shared)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return rowwise.take_rows(self.gpu, x, rows)

    def put_rows(self, x: Tensor, target: Tensor, rows: Tensor | None = None) -> None:
        rowwise.put_rows(self.gpu, x, target, rows, adds=False)

    def logits(
        self, x: Tensor, weight: Matrix, scale: float = 1.0, soft_cap: float | None = None
    ) -> Tensor:
        return linear.logits(self.gpu, x, weight, scale, soft_cap)

    def fill_pending(self, tokens: Tensor, req_indices: Tensor, state: SamplerState) -> None:
        sampling.fill_pending(self.gpu, tokens, req_indices, state)

    def sample(
        self, logits: Tensor, req_indices: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        return sampling.sample(self.gpu, logits, req_indices, positions, state)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        return sampling.score(self.gpu, logits, tokens, top)

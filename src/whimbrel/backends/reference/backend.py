"""The reference back end. Activations are float32; only caches and weights are rounded."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from whimbrel.backends.reference import attention
from whimbrel.backends.reference.latent import ReferenceLatentOps
from whimbrel.backends.reference.rounding import quantize, round_activations, to_float8
from whimbrel.backends.reference.routing import route
from whimbrel.backends.reference.sampling import sample_row
from whimbrel.core.cache import CacheSpec
from whimbrel.core.settings import Quantization
from whimbrel.core.step import NOT_FINITE, PENDING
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
from whimbrel.ops.sampler import IntParam, SamplerState, Uses
from whimbrel.ops.tensor import FLOAT8, Array
from whimbrel.ops.weights import MXFP4_GROUP, Dense, GroupedInt, Mxfp4, Weight


@dataclass(frozen=True)
class Matrix:
    values: Array  # [rows, columns], float32
    bias: Array  # [rows]
    integer_group: int | None  # if set, activations are rounded to int8 in such groups
    input_order: Array | slice  # in which they are grouped


class ReferenceBackend(HostBackend):
    description = hardware = "NumPy reference"

    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        self.dtype = np.dtype(dtype)

    @property
    def latent(self) -> ReferenceLatentOps:
        return ReferenceLatentOps(self)

    def allocate_cache(self, spec: CacheSpec, pages: int) -> Array:
        if len(spec.entry_shape) == 1:
            return self._allocate_rows(spec, pages)
        return np.zeros((pages * self.page_size, *spec.entry_shape), spec.dtype)

    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Matrix:
        parts = [self._convert(part, quantization) for part in parts]
        first, group, order = parts[0], None, None
        if isinstance(first, GroupedInt):
            group, order = first.group_size, first.input_order
        elif isinstance(first, Mxfp4):
            group = MXFP4_GROUP
        biases = [np.zeros(p.shape[0]) if p.bias is None else p.bias for p in parts]
        columns = slice(None) if order is None else order
        return Matrix(
            np.concatenate([part.dequantize() for part in parts]),
            np.concatenate(biases).astype(np.float32),
            None if self.dtype == np.float32 else group,
            columns,
        )

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> list[Matrix]:
        return [self.pack(parts, quantization=quantization) for parts in experts]

    def _convert(self, weight: Weight, quantization: Quantization | None) -> Weight:
        if not isinstance(weight, Dense):
            return weight
        if quantization:
            return quantize(weight, quantization)
        return replace(weight, values=weight.values.astype(self.dtype, copy=False))

    def embed(self, tokens: Array, table: Matrix, scale: float = 1.0) -> Array:
        rows: Array = table.values[tokens] * np.float32(scale)
        return rows

    def rms_norm(self, x: Array, norm: Norm) -> Array:
        groups = x.reshape(*x.shape[:-1], *norm.weight.shape)
        if norm.centered:
            groups = groups - groups.mean(axis=-1, keepdims=True)
        mean_square = np.mean(np.square(groups), axis=-1, keepdims=True)
        normed: Array = groups / np.sqrt(mean_square + norm.eps) * norm.weight
        return (normed if norm.bias is None else normed + norm.bias).reshape(x.shape)

    def add_rms_norm(self, x: Array, residual: Array, norm: Norm, scale: float = 1.0) -> Array:
        residual += x * scale
        return self.rms_norm(residual, norm)

    def linear(self, x: Array, weight: Matrix) -> Array:
        order = weight.input_order
        x = x[:, order]
        if weight.integer_group:
            x = round_activations(x, weight.integer_group)
        y: Array = x @ weight.values[:, order].T + weight.bias
        return y.astype(np.float32, copy=False)

    def gated_linear(self, x: Array, weight: Matrix, activation: Activation) -> Array:
        gate, up = np.split(self.linear(x, weight), 2, axis=1)
        return self.gate(gate, up, activation)

    def gate(self, gate: Array, up: Array, activation: Activation) -> Array:
        slope, cubic, limit, shift = activation
        g, u = np.minimum(gate, limit), np.clip(up, -limit, limit)
        with np.errstate(over="ignore"):
            gated: Array = g / (1 + np.exp(-g * (slope + cubic * g * g))) * (u + shift)
        return gated

    def gelu(self, x: Array) -> Array:
        share: Array = np.vectorize(math.erfc, [np.float32])(-x / math.sqrt(2)) / 2
        return np.multiply(x, share, out=share)

    def scale_rows(self, x: Array, factors: Array) -> Array:
        scaled: Array = x * factors
        return scaled

    def add(self, x: Array, total: Array) -> None:
        total += x

    def rope_store(
        self,
        q: Array,
        k: Array,
        v: Array,
        rotary: Rotary,
        cache: Array,
        batch: Batch,
        scales: CacheScales = UNSCALED,
    ) -> Array:
        def rotate(x: Array, norm: Norm | None) -> Array:
            x = self.rms_norm(x, norm) if norm else x
            if rotary.cos_sin is None:
                return x
            cos, sin = np.split(rotary.cos_sin[batch.positions][:, None], 2, axis=-1)
            a, b = np.split(x, 2, axis=-1)
            return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        q, k = rotate(q, rotary.query_norm), rotate(k, rotary.key_norm)
        entries = np.stack([k * (1 / scales.key), v * (1 / scales.value)], axis=1)
        cache[batch.slots] = to_float8(entries) if cache.dtype == FLOAT8 else entries
        if rotary.query_scales is not None:
            q = q * rotary.query_scales[batch.positions, None, None]
        return q

    def attention(
        self, q: Array, cache: Array, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Array:
        out = np.zeros(q.shape, np.float32)
        sinks = -np.inf if variant.sinks is None else variant.sinks[:, None, None]
        for rows, slots in attention.requests(batch, self.page_size):
            visible = attention.visibility(batch, rows, len(slots), variant)
            seen = visible.any(axis=0)  # the others may hold anything
            entries = cache[slots[seen]].astype(np.float32).transpose(1, 2, 0, 3)
            k, v = np.repeat(entries, q.shape[1] // cache.shape[2], axis=1)  # [heads, keys, dim]
            scores = (
                q[rows].transpose(1, 0, 2) @ k.transpose(0, 2, 1) * (scale * variant.scales.key)
            )
            scores = np.where(
                visible[:, seen], attention.soft_cap(scores, variant.soft_cap), -np.inf
            )
            out[rows] = (attention.softmax(scores, sinks) @ v).transpose(1, 0, 2)
        return out * np.float32(variant.scales.value)

    def route(
        self, logits: Array, routing: Routing, tokens: Array | None = None
    ) -> tuple[Array, Array]:
        return route(logits, routing, tokens)

    def experts(
        self,
        x: Array,
        gate_up: list[Matrix],
        down: list[Matrix],
        weights: Array,
        ids: Array,
        activation: Activation,
        shared: Array | None = None,
    ) -> Array:
        terms = np.zeros((*ids.shape, len(down[0].values)), np.float32)
        for expert in np.unique(ids[ids != -1]):
            tokens, slots = np.nonzero(ids == expert)
            inner = self.gated_linear(x[tokens], gate_up[expert], activation)
            terms[tokens, slots] = self.linear(inner, down[expert]) * weights[tokens, slots, None]
        out: Array = terms.sum(axis=1)
        return out if shared is None else out + shared

    def take_rows(self, x: Array, rows: Array) -> Array:
        taken: Array = x[rows]
        return taken

    def put_rows(self, x: Array, target: Array, rows: Array | None = None) -> None:
        target[slice(None) if rows is None else rows] = x

    def logits(
        self, x: Array, weight: Matrix, scale: float = 1.0, soft_cap: float | None = None
    ) -> Array:
        return attention.soft_cap(self.linear(x, weight) * np.float32(scale), soft_cap)

    def fill_pending(self, tokens: Array, req_indices: Array, state: SamplerState) -> None:
        leading = tokens[: len(req_indices)]
        leading[:] = np.where(leading == PENDING, state.last_tokens[req_indices], leading)

    def sample(
        self, logits: Array, req_indices: Array, positions: Array, state: SamplerState
    ) -> Array:
        for row, req_index, position in zip(logits, req_indices, positions, strict=True):
            token = (
                sample_row(row, state, req_index, int(position)) if np.isfinite(row).all() else 0
            )
            state.last_tokens[req_index] = token
            if state.ints[req_index, IntParam.USES] & Uses.COUNTS:
                state.counts[req_index, token] += 2
        return np.where(np.isfinite(logits).all(axis=1), state.last_tokens[req_indices], NOT_FINITE)

    def logprobs(self, logits: Array, tokens: Array, top: int) -> tuple[Array, Array, Array]:
        best = np.argsort(-logits, axis=1, kind="stable")[:, :top] if top else logits[:, :0]
        ids = np.concatenate([np.maximum(tokens, 0)[:, None], best.astype(np.int32)], axis=1)
        chosen = np.take_along_axis(logits, ids, axis=1)
        peak = logits.max(axis=1, keepdims=True)
        total = np.exp(logits - peak).sum(axis=1, keepdims=True)
        ranks = 1 + (logits > chosen[:, :1]).sum(axis=1, dtype=np.int32)
        return ids, chosen - peak - np.log(total), ranks

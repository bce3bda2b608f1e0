"""Grouped-query attention over a paged cache."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from whimbrel.core.cache import CacheSpec
from whimbrel.distributed.ranks import widen
from whimbrel.layers.cache_scales import largest_output, safe_scale, stored_scale
from whimbrel.layers.linear import OutputProjection, Projections
from whimbrel.layers.rope import Rope
from whimbrel.layers.scope import Cache, NormKind, Scope
from whimbrel.ops.attention import CacheScales, Rotary, Variant
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.ops.weights import Weight, take_rows


class Temperature(NamedTuple):
    """Llama 4's attention temperature: q is scaled by `1 + gain · ln(1 + (p + shift) // step)`."""

    gain: float
    step: int  # positions
    shift: int = 1

    def factors(self, positions: Array) -> Array:
        """Compute the query's factor at each position p: `[positions]` → the same."""
        factors: Array = 1 + self.gain * np.log1p((positions + self.shift) // self.step)
        return factors


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """The sizes and options of one layer's grouped-query attention."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    interleaved: bool = False  # whether RoPE rotates pairs (2i, 2i + 1)
    value_dim: int | None = None  # of a value head, if it is less than `head_dim`
    value_scale: float = 1.0  # on values; the block applies it, to the output
    fused_qkv: bool = False  # whether one `qkv_proj` holds all of q, then of k, then of v
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False  # whether `q_proj` also gives a sigmoid gate, after each head
    head_norm: NormKind | None = None  # of each query and key head, before RoPE
    norm_per_head: bool = False  # whether each head has weights of its own for that
    norm_spans_heads: bool = False  # whether it is instead one norm, over all heads together
    value_norm_eps: float | None = None  # if given, each value head gets an RMSNorm with no weight
    has_v_proj: bool = True  # if not, values are the keys before their norm and RoPE
    causal: bool = True
    bidirectional_images: bool = False  # whether an image's tokens also see its later ones
    window: int | None = None  # this and the next two are as in `Variant`
    chunk: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    temperature: Temperature | None = None
    name: str = "self_attn"  # of its module in a layer

    def check(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        rope = self.rope
        lists = (rope.divisors, rope.short_factor, rope.long_factor) if rope else ()
        if any(2 * len(divisors) != self.rotary_dim for divisors in lists if divisors):
            raise ValueError("RoPE's divisors are not one for each pair of a head")
        if self.value_dim and self.value_dim > self.head_dim:
            raise ValueError("a v_head_dim above head_dim is not supported")
        if self.head_dim % 2:
            raise ValueError(f"RoPE needs an even head_dim, not {self.head_dim}")
        if self.rotary_dim % 2 or not self.rotary_dim:
            raise ValueError(f"partial_rotary_factor leaves RoPE {self.rotary_dim} values to pair")

    def build(self, layer: Scope, input_norm: Norm) -> "Attention":
        return Attention(layer / self.name, self, input_norm)

    @property
    def rotary_dim(self) -> int:
        """The number of a head's leading values that RoPE rotates."""
        return self.rope.rotary_dim(self.head_dim) if self.rope else self.head_dim

    @property
    def pair_order(self) -> Array:
        """The permutation `[head_dim]` that puts interleaved RoPE pairs in the rotate-half layout.

        Applied to the weights of both q and k, it leaves the scores as they were.
        """
        order = np.arange(self.head_dim)
        if self.interleaved:
            order[: self.rotary_dim] = order[: self.rotary_dim].reshape(-1, 2).T.ravel()
        return order


class Attention:
    """Grouped-query attention with RoPE and a paged KV cache, sharded over ranks by head.

    `input_norm` is the norm that feeds it, from which an FP8 cache's scales are bounded. It
    declares its own cache unless `cache` is given.
    """

    def __init__(
        self, scope: Scope, shape: AttentionShape, input_norm: Norm, cache: Cache | None = None
    ) -> None:
        self._ops, self._shape = scope.ops, shape
        place = scope.ranks.replica.place
        queries = place.heads(shape.heads, "attention heads")
        keys = place.heads(shape.kv_heads, "key and value heads", copies=True)
        own = {"q": queries, "k": keys, "v": keys}
        self._heads = [span.stop - span.start for span in own.values()]
        inputs = math.prod(input_norm.weight.shape)
        names = "qkv" if shape.has_v_proj else "qk"
        parts = [_projection(scope, name, own[name], inputs, shape) for name in names]
        if shape.output_gate:
            parts.append(_projection(scope, "gate", queries, inputs, shape))
        self._qkv = self._pack(scope, parts)
        self._group, value_dim = scope.ranks.replica, shape.value_dim or shape.head_dim
        sizes = shape.hidden, shape.heads * value_dim, widen(queries, value_dim)
        output = scope.find("o_proj", "out_proj")
        self._output = OutputProjection(output, *sizes, bias=shape.output_bias)

        self._value_norm = _value_norm(scope, shape, self._heads[2])
        self._norms = _head_norms(scope, shape, own)
        cos_sin = scope.rope_table(shape.rope, shape.rotary_dim) if shape.rope else None
        is_fused = not (shape.norm_per_head or shape.norm_spans_heads)
        self._rotary = Rotary(cos_sin, *self._norms if is_fused else ())
        if temperature := shape.temperature:
            factors = scope.tables.get(temperature, scope.ops, scope.positions, temperature.factors)
            self._rotary = replace(self._rotary, query_scales=factors)

        variant = Variant(shape.causal, shape.window, shape.chunk, shape.soft_cap)
        if shape.sinks:
            sinks = (scope / "sinks").array(shape.heads)[queries]
            variant = replace(variant, sinks=scope.ops.upload(sinks))
        if scope.kv_cache_dtype == "fp8":
            variant = replace(
                variant, scales=self._scales(scope, input_norm, parts[1 : len(names)])
            )
            scope.journal.constant(variant.scales, self._set_scales)
        self._variant = variant
        self._cache = cache or self._declare_cache(scope)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Cache the tokens' keys and values, and attend: `[tokens, hidden]` → the same."""
        batch, parts = self._cache.view(batch), self._qkv(x)
        if not self._shape.has_v_proj:
            parts.insert(2, parts[1])
        return self._attend(self._store(parts[:3], batch), batch, *parts[3:])

    def read_cache(self, q: Tensor, batch: Batch) -> Tensor:
        """Attend from another layer's queries `[tokens, heads, head_dim]` → the same."""
        return self._mix(q, self._cache.view(batch))

    def _pack(self, scope: Scope, parts: list[Weight]) -> Projections:
        """Pack the projections that `__call__` applies."""
        return Projections(scope, parts)

    def _mix(self, q: Tensor, batch: Batch) -> Tensor:
        """Attend to the cache: `[tokens, heads, head_dim]` → the same."""
        ops, storage, scale = self._ops, self._cache.storage, self._shape.scale
        mixed = ops.attention.attention(q, storage, batch, scale, self._variant)
        # Those few rows are computed again, which spares every kernel a mask for them.
        for image in batch.images if self._shape.bidirectional_images else ():
            both_ways, flat = replace(self._variant, causal=False), (-1, q.shape[1] * q.shape[2])
            own = ops.attention.attention(
                q[image.rows], storage, batch.for_image(image), scale, both_ways
            )
            ops.tensor.put_rows(ops.view(own, flat), ops.view(mixed, flat)[image.rows])
        return mixed

    def _declare_cache(self, scope: Scope) -> Cache:
        entry, variant = (2, self._heads[1], self._shape.head_dim), self._variant
        window = variant.window or variant.chunk
        return scope.declare_cache(CacheSpec(entry, scope.cache_dtype).with_window(window))

    def _store(self, parts: list[Tensor], batch: Batch) -> Tensor:
        """Cache k and v of the projected `parts`, and return q as `[tokens, heads, head_dim]`."""
        ops = self._ops
        if self._value_norm:
            parts[2] = ops.norm.rms_norm(parts[2], self._value_norm)
        if self._shape.norm_per_head:
            parts[:2] = map(ops.norm.rms_norm, parts, self._norms)
        elif self._shape.norm_spans_heads:
            parts[:2] = map(self._norm_over_ranks, parts, self._norms)
        dim = self._shape.head_dim
        q, k, v = (ops.view(part, (part.shape[0], part.shape[1] // dim, dim)) for part in parts)
        storage, scales = self._cache.storage, self._variant.scales
        return ops.attention.rope_store(q, k, v, self._rotary, storage, batch, scales)

    def _norm_over_ranks(self, x: Tensor, norm: Norm) -> Tensor:
        """Norm this rank's heads `[tokens, heads · head_dim]` together with every other rank's."""
        width = x.shape[1] * self._group.place.size
        normed = self._ops.norm.rms_norm(self._group.join(x, width), norm)
        return normed[:, self._group.place.span(width)]

    def _attend(self, q: Tensor, batch: Batch, gate: Tensor | None = None) -> Tensor:
        """Attend to the cache, and project: `[tokens, heads, head_dim]` → `[tokens, hidden]`."""
        mixed = self._mix(q, batch)
        tokens, heads, width = q.shape
        if (value_dim := self._shape.value_dim or width) < width:
            padded = self._ops.view(mixed, (tokens * heads, width))
            mixed = self._ops.tensor.join([padded[:, :value_dim]])
        mixed = self._ops.view(mixed, (tokens, heads * value_dim))
        if gate is not None:
            mixed = self._ops.activation.multiply(gate, mixed, sigmoid=True)
        return self._output(mixed)

    def _set_scales(self, scales: CacheScales) -> None:
        self._variant = replace(self._variant, scales=scales)

    def _scales(self, scope: Scope, norm: Norm, weights: list[Weight]) -> CacheScales:
        """Return the FP8 cache's scales: the checkpoint's, or else ones that cannot saturate."""
        keys, values = weights[0], weights[-1]  # one matrix may give both
        key, value = (stored_scale(scope, letter) for letter in "kv")
        value = value and value / self._shape.value_scale  # it was measured on scaled values
        if key is None:
            source = (self._norms[1], None) if self._norms else (norm, keys)
            rope_gain = math.sqrt(2) * self._shape.rope.amplitude if self._shape.rope else 1
            key = safe_scale(largest_output(scope.ops, *source) * rope_gain)
        source = (self._value_norm, None) if self._value_norm else (norm, values)
        return CacheScales(key, value or safe_scale(largest_output(scope.ops, *source)))


def _projection(scope: Scope, name: str, own: slice, inputs: int, shape: AttentionShape) -> Weight:
    """Read the heads `own` of q, k, v or the output gate, with q and k in `pair_order`."""
    module, heads, width = scope / f"{name}_proj", shape.kv_heads, shape.head_dim
    if name in ("q", "gate"):
        module, heads, width = scope / "q_proj", shape.heads, width * (1 + shape.output_gate)
    if name == "v":
        width = shape.value_dim or width
    if shape.fused_qkv:
        first = {"q": 0, "k": shape.heads, "v": shape.heads + shape.kv_heads}[name]
        module, heads = scope / "qkv_proj", shape.heads + 2 * shape.kv_heads
        own = slice(first + own.start, first + own.stop)
    weight = module.matrix(heads * width, inputs, bias=shape.qkv_bias, outputs=widen(own, width))
    if width == shape.head_dim and (name == "v" or not shape.interleaved):
        return weight
    # Narrow values are padded with copies, since a cache has one width for keys and values.
    rows = {"gate": np.arange(shape.head_dim, width), "v": np.arange(shape.head_dim) % width}
    within = rows.get(name, shape.pair_order)
    return take_rows(weight, np.arange(weight.shape[0]).reshape(-1, width)[:, within].ravel())


def _value_norm(scope: Scope, shape: AttentionShape, heads: int) -> Norm | None:
    """Make the norm of each of this rank's value heads, if the layer has one."""
    if shape.value_norm_eps is None:
        return None
    ones = np.ones((heads, shape.head_dim), np.float32)
    return Norm(scope.ops.upload(ones), shape.value_norm_eps)


def _head_norms(scope: Scope, shape: AttentionShape, own: dict[str, slice]) -> list[Norm]:
    """Load the q norm and the k norm, if the layer has them."""
    if (kind := shape.head_norm) is None:
        return []
    if shape.norm_spans_heads:
        # A rank keeps only its own part of the norm's output, so any weights do for the rest.
        # Where ranks hold copies of a head, all heads repeat alike, and the mean is unchanged.
        ranks = scope.ranks.replica.place.size
        parts = (
            (scope / f"{name}_norm.weight")
            .array(heads * shape.head_dim)
            .reshape(heads, -1)[own[name]]
            for name, heads in (("q", shape.heads), ("k", shape.kv_heads))
        )
        return [Norm(scope.ops.upload(np.tile(part.ravel(), ranks)), kind.eps) for part in parts]
    if not shape.norm_per_head:
        return [(scope / f"{name}_norm").norm(shape.head_dim, kind) for name in "qk"]
    weights = (
        (scope / f"{name}_norm.weight").array(heads, shape.head_dim)[own[name], shape.pair_order]
        for name, heads in (("q", shape.heads), ("k", shape.kv_heads))
    )
    return [Norm(scope.ops.upload(weight), kind.eps, kind.centered) for weight in weights]

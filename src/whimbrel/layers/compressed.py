"""DeepSeek-V4's attention: a sliding window, plus KV entries that each compress many tokens."""

from dataclasses import dataclass

import numpy as np

from whimbrel.checkpoint.sharding import take_columns
from whimbrel.core.cache import CacheSpec
from whimbrel.core.errors import SettingsError
from whimbrel.distributed.ranks import widen
from whimbrel.layers.indexer import Indexer, IndexerShape, key_ranges_of
from whimbrel.layers.linear import Linear, OutputProjection, Projections
from whimbrel.layers.rope import Rope
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.mla import LatentFormat, Latents, PartialRope
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import take_rows


@dataclass(frozen=True, kw_only=True)
class CompressedShape:
    """The sizes and options of one layer's compressed attention."""

    hidden: int
    heads: int
    head_dim: int  # one vector of this width is both key and value
    rope_dim: int  # the last values of a head, which have RoPE
    q_lora_rank: int
    groups: int  # of heads, each with its own first output projection
    o_lora_rank: int
    window: int
    ratio: int  # tokens per compressed entry; 0 for a layer with the window alone
    rope: Rope
    norm: NormKind
    indexer: IndexerShape | None  # if set, groups overlap and only the chosen entries are read


class Compressor:
    """Pools each group of `ratio` tokens into one KV entry, with learned gates.

    Its state is a windowed cache, so prefix hits and rejected draft tokens need no special
    handling.
    """

    def __init__(self, scope: Scope, shape: CompressedShape, width: int) -> None:
        self._ops, self._overlap = scope.ops, shape.indexer is not None
        span = 2 if self._overlap else 1
        parts = [(scope / n).matrix(span * width, shape.hidden) for n in ("kv_proj", "gate_proj")]
        self._inputs = Projections(scope, parts)
        self._bias = scope.ops.upload((scope / "position_bias").array(shape.ratio, span * width))
        self.norm = (scope / "kv_norm").norm(width, shape.norm)
        state = CacheSpec((2 * span * width,), "float32").with_window(span * shape.ratio)
        self._state = scope.declare_cache(state)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Compress `[tokens, hidden]` → `[tokens, width]`. Only rows that end a group are set."""
        values, gates = self._inputs(x)
        state, batch = self._state.storage, self._state.view(batch)
        return self._ops.mla.compress(
            values, gates, self._bias, state, batch, overlap=self._overlap
        )


class GroupedOutput:
    """The low-rank output projection: one matrix for each group of heads, then one for all.

    Ranks may share a group.
    """

    def __init__(self, scope: Scope, shape: CompressedShape, heads: slice) -> None:
        self._ops, self._rank = scope.ops, shape.o_lora_rank
        groups = scope.ranks.replica.place.heads(shape.groups, "output groups", copies=True)
        self._groups, outputs = groups.stop - groups.start, widen(groups, self._rank)
        rows, columns = shape.groups * self._rank, shape.heads * shape.head_dim // shape.groups
        self._inputs = (heads.stop - heads.start) * shape.head_dim // self._groups
        start = heads.start * shape.head_dim % columns
        first = (scope / "o_a_proj").matrix(rows, columns, outputs=outputs)
        first, inputs = take_columns(first, slice(start, start + self._inputs))
        if not isinstance(inputs, slice):
            raise SettingsError(f"the inputs of {scope.name}.o_a_proj are reordered: lower tp")
        each = ([take_rows(first, widen(slice(g, g + 1), self._rank))] for g in range(self._groups))
        self._first = scope.ops.linear.pack_stack(
            self._groups, each, quantization=scope.quantization
        )
        self._second = OutputProjection(scope / "o_b_proj", shape.hidden, rows, outputs)

    def __call__(self, mixed: Tensor) -> Tensor:
        """Project `[tokens, heads, head_dim]` → `[tokens, hidden]`."""
        ops, tokens = self._ops, mixed.shape[0]
        grouped = ops.view(mixed, (tokens, self._groups, self._inputs))
        ranked = ops.linear.grouped_linear(grouped, self._first)
        return self._second(ops.view(ranked, (tokens, self._groups * self._rank)))


class CompressedAttention:
    """Multi-query attention over a window of tokens, and over compressed entries before it."""

    def __init__(self, scope: Scope, shape: CompressedShape) -> None:
        ops = self._ops = scope.ops
        self._shape = shape
        self._rope = PartialRope(scope.rope_table(shape.rope, shape.rope_dim))
        self._format = LatentFormat(
            shape.head_dim - shape.rope_dim, shape.rope_dim, scope.cache_dtype
        )
        self._window = scope.declare_cache(self._format.spec(window=shape.window))

        query = (scope / "q_a_proj").matrix(shape.q_lora_rank, shape.hidden)
        self._down = Projections(
            scope, [query, (scope / "kv_proj").matrix(shape.head_dim, shape.hidden)]
        )
        self._query_norm = (scope / "q_a_norm").norm(shape.q_lora_rank, shape.norm)
        heads = scope.ranks.replica.place.heads(shape.heads, "attention heads")
        sizes = shape.heads * shape.head_dim, shape.q_lora_rank
        self._query = Linear(scope / "q_b_proj", *sizes, outputs=widen(heads, shape.head_dim))
        ones = np.ones((shape.heads, shape.head_dim), np.float32)[heads]
        self._head_norm = Norm(ops.upload(ones), shape.norm.eps)
        self._key_norm = (scope / "kv_norm").norm(shape.head_dim, shape.norm)
        self._sinks = ops.upload((scope / "sinks").array(shape.heads)[heads])
        self._output = GroupedOutput(scope, shape, heads)

        if shape.ratio:
            self._compressor = Compressor(scope / "compressor", shape, shape.head_dim)
            self._entries = scope.declare_cache(self._format.spec(shape.ratio))
        if index := shape.indexer:
            own = scope / "compressor.indexer"
            self._index_keys = Compressor(own, shape, index.head_dim)
            self._index_weights = Linear(own / "scorer.weights_proj", index.heads, shape.hidden)
            self._indexer = Indexer(own / "q_b_proj", index, self._index_keys.norm, self._rope)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Cache the tokens' entries, and attend: `[tokens, hidden]` → the same."""
        ops, shape, format = self._ops, self._shape, self._format
        query_latent, row = self._down(x)
        query_latent = ops.norm.rms_norm(query_latent, self._query_norm)
        cache, windowed = self._window.storage, self._window.view(batch)
        ops.mla.store_latents(row, self._key_norm, self._rope, format, cache, windowed)
        keys = [Latents(cache, key_ranges_of(ops.mla, windowed, window=shape.window))]
        if shape.ratio:
            keys.append(self._compressed(x, query_latent, batch))

        tokens, (heads, width) = x.shape[0], self._head_norm.weight.shape
        q = ops.view(
            ops.norm.rms_norm(self._query(query_latent), self._head_norm), (tokens, heads, width)
        )
        ops.mla.rotate(q, batch.positions, self._rope)
        parts, scale = (q[:, :, : format.plain], q[:, :, format.plain :]), width**-0.5
        mixed = ops.mla.attend(*parts, keys, format, scale, whole_values=True, sinks=self._sinks)
        ops.mla.rotate(mixed, batch.positions, self._rope, inverse=True)  # values carry RoPE too
        return self._output(mixed)

    def _compressed(self, x: Tensor, query_latent: Tensor, batch: Batch) -> Latents:
        """Cache the new compressed entries, and return those that each token attends to."""
        ratio, cache, chosen = self._shape.ratio, self._entries.storage, None
        entries, norm = self._compressor(x, batch), self._compressor.norm
        self._ops.mla.store_latents(entries, norm, self._rope, self._format, cache, batch, ratio)
        if self._shape.indexer:
            keys, weights = self._index_keys(x, batch), self._index_weights(x)
            chosen = self._indexer(query_latent, keys, weights, batch)
        return Latents(cache, key_ranges_of(self._ops.mla, batch, ratio), chosen)

"""Multi-head latent attention (MLA), as in DeepSeek-V2 and V3."""

from dataclasses import dataclass

from whimbrel.distributed.ranks import widen
from whimbrel.layers.indexer import Indexer, IndexerShape, key_ranges_of
from whimbrel.layers.linear import Linear, OutputProjection, Projections
from whimbrel.layers.rope import Rope
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.mla import LatentFormat, Latents, PartialRope, UpProjection
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Dense, Weight

_LATENT_NORM = NormKind(1e-6)  # whatever the config says of the other norms
_TOPK = "top-k keys"  # in `Batch.memo`


@dataclass(frozen=True, kw_only=True)
class LatentShape:
    """The sizes and options of one layer's MLA."""

    hidden: int
    heads: int
    q_lora_rank: int | None  # if set, queries pass through a latent too
    kv_lora_rank: int  # the width of the cached latent
    nope_dim: int  # the values of a query or key head that have no RoPE
    rope_dim: int  # and those that have it
    v_dim: int
    rope: Rope
    interleaved: bool
    bias: bool
    indexer: IndexerShape | None = None
    reuses_topk: bool = False  # whether it attends to the keys that an earlier indexer chose

    def check(self) -> None:
        if self.rope_dim % 2:
            raise ValueError(f"RoPE needs an even qk_rope_head_dim, not {self.rope_dim}")
        if self.indexer and self.rope_dim > self.indexer.head_dim:
            raise ValueError("qk_rope_head_dim is more than index_head_dim")

    def build(self, layer: Scope, input_norm: Norm) -> "LatentAttention":
        return LatentAttention(layer / "self_attn", self)


class LatentAttention:
    """MLA: all heads share one cached row `[kv_lora_rank + rope_dim]` for each token."""

    def __init__(self, scope: Scope, shape: LatentShape) -> None:
        self._ops, self._shape = scope.ops, shape
        self._rope = PartialRope(
            scope.rope_table(shape.rope, shape.rope_dim), interleaved=shape.interleaved
        )
        self._scale = (shape.nope_dim + shape.rope_dim) ** -0.5 * shape.rope.score_factor
        self._format = LatentFormat(shape.kv_lora_rank, shape.rope_dim, scope.cache_dtype)
        self._cache = scope.declare_cache(self._format.spec())

        width = shape.heads * (shape.nope_dim + shape.rope_dim)
        row = shape.kv_lora_rank + shape.rope_dim
        heads = scope.ranks.replica.place.heads(shape.heads, "attention heads")
        queries = widen(heads, shape.nope_dim + shape.rope_dim)
        if rank := shape.q_lora_rank:
            first = (scope / "q_a_proj").matrix(rank, shape.hidden, bias=shape.bias)
            self._query_norm = (scope / "q_a_layernorm").norm(rank, _LATENT_NORM)
            self._query = Linear(scope / "q_b_proj", width, rank, outputs=queries)
        else:
            first = (scope / "q_proj").matrix(width, shape.hidden, outputs=queries)
        second = (scope / "kv_a_proj_with_mqa").matrix(row, shape.hidden, bias=shape.bias)
        self._down = Projections(scope, [first, second])
        self._norm = (scope / "kv_a_layernorm").norm(shape.kv_lora_rank, _LATENT_NORM)
        each = shape.nope_dim + shape.v_dim
        up = (scope / "kv_b_proj").matrix(
            shape.heads * each, shape.kv_lora_rank, outputs=widen(heads, each)
        )
        self._up = _up_projection(scope, shape, up)
        sizes = shape.hidden, shape.heads * shape.v_dim, widen(heads, shape.v_dim)
        self._output = OutputProjection(scope / "o_proj", *sizes, bias=shape.bias)

        self._indexer = None
        if index := shape.indexer:
            rope = PartialRope(self._rope.cos_sin, leading=True, interleaved=index.interleaved)
            self._indexer = TokenIndexer(scope / "indexer", index, rope)
        elif shape.reuses_topk:
            (scope / "indexer").skip()  # a config may share choices among layers trained apart

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Cache the tokens' latents, and attend: `[tokens, hidden]` → the same."""
        ops, shape, tokens = self._ops, self._shape, x.shape[0]
        q, row = self._down(x)
        cache = self._cache.storage
        ops.mla.store_latents(row, self._norm, self._rope, self._format, cache, batch)
        if shape.q_lora_rank:
            q = ops.norm.rms_norm(q, self._query_norm)
            if self._indexer:
                batch.memo[_TOPK] = self._indexer(x, q, batch)
            q = self._query(q)
        q = ops.view(q, (tokens, self._up.heads, shape.nope_dim + shape.rope_dim))
        ops.mla.rotate(q, batch.positions, self._rope)

        chosen = batch.memo[_TOPK] if self._indexer or shape.reuses_topk else None
        keys = Latents(cache, key_ranges_of(ops.mla, batch), chosen)
        parts = q[:, :, : shape.nope_dim], q[:, :, shape.nope_dim :]
        mixed = ops.mla.attend_projected(*parts, self._up, keys, self._format, self._scale, batch)
        return self._output(ops.view(mixed, (tokens, self._up.heads * shape.v_dim)))


class TokenIndexer:
    """The indexer of V3.2 and GLM, which has a key for every token."""

    def __init__(self, scope: Scope, shape: IndexerShape, rope: PartialRope) -> None:
        key = (scope / "wk").matrix(shape.head_dim, shape.hidden)
        weights = (scope / "weights_proj").matrix(shape.heads, shape.hidden)
        self._inputs = Projections(scope, [key, weights])
        norm = (scope / "k_norm").norm(shape.head_dim, NormKind(1e-6, centered=True, biased=True))
        self._indexer = Indexer(scope / "wq_b", shape, norm, rope)

    def __call__(self, x: Tensor, query_latent: Tensor, batch: Batch) -> Tensor:
        """Pick keys for `x` `[tokens, hidden]`, as int32 `[tokens, top_k]`."""
        keys, weights = self._inputs(x)
        return self._indexer(query_latent, keys, weights, batch)


def _up_projection(scope: Scope, shape: LatentShape, weight: Weight) -> UpProjection:
    """Split `kv_b_proj` into a key and a value matrix for each head.

    They stay in floats: absorbing the key matrix into the query transposes it, across any
    quantisation groups.
    """
    heads = weight.dequantize().reshape(-1, shape.nope_dim + shape.v_dim, shape.kv_lora_rank)
    # A head is converted only when it is packed, since sizing a model looks at just the first.
    keys, values = (
        scope.ops.linear.pack_stack(len(part), ([Dense(it.astype(scope.ops.dtype))] for it in part))
        for part in (heads[:, : shape.nope_dim].mT, heads[:, shape.nope_dim :])
    )
    return UpProjection(keys, values, len(heads))

"""The indexer of sparse attention, which scores all earlier keys cheaply and picks the top k."""

from dataclasses import dataclass

import numpy as np

from whimbrel.core.errors import CheckpointError
from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.indexer import IndexEncoding, IndexFormat, IndexOperands, IndexVectors
from whimbrel.ops.mla import KeyRanges, MlaOps, PartialRope
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class IndexerShape:
    """The sizes and options of one layer's indexer."""

    hidden: int
    q_lora_rank: int
    heads: int
    head_dim: int
    top_k: int  # keys that each token attends to
    interleaved: bool
    ratio: int = 1  # tokens per key


def key_ranges_of(
    mla: MlaOps, batch: Batch, ratio: int = 1, window: int | None = None
) -> KeyRanges:
    """Return the range of keys that each token may attend to, computed once per forward pass."""
    if (key := (KeyRanges, ratio, window)) not in batch.memo:
        batch.memo[key] = mla.key_ranges(batch, ratio, window)
    ranges: KeyRanges = batch.memo[key]
    return ranges


class Indexer:
    """Picks the keys that each token attends to. `scope` names its query projection."""

    def __init__(
        self, scope: Scope, shape: IndexerShape, key_norm: Norm, rope: PartialRope
    ) -> None:
        self._ops, self._shape = scope.ops, shape
        self._norm, self._rope = key_norm, rope
        self._format = _choose_format(scope, shape)
        self._query = Linear(scope, shape.heads * shape.head_dim, shape.q_lora_rank)
        self._caches = [scope.declare_cache(spec) for spec in self._format.specs(shape.ratio)]

    def __call__(self, query_latent: Tensor, keys: Tensor, weights: Tensor, batch: Batch) -> Tensor:
        """Cache `keys`, and return each token's best key indices, int32 `[tokens, top_k]`.

        `query_latent` is `[tokens, q_lora_rank]`, `keys` is `[tokens, head_dim]`, and `weights`, by
        which the heads' scores are summed, is `[tokens, heads]`.
        """
        ops, shape, format, rope = self._ops, self._shape, self._format, self._rope
        stored = IndexVectors(*(cache.storage for cache in self._caches))
        ops.indexer.store_index_keys(keys, self._norm, rope, format, stored, batch, shape.ratio)
        q = ops.view(self._query(query_latent), (keys.shape[0], shape.heads, shape.head_dim))
        scales = shape.head_dim**-0.5, shape.heads**-0.5
        queries = ops.indexer.index_queries(q, weights, batch.positions, rope, format, scales)
        ranges = key_ranges_of(ops.mla, batch, shape.ratio)
        return ops.indexer.select(IndexOperands(*queries, stored, format, ranges), shape.top_k)


def _choose_format(scope: Scope, shape: IndexerShape) -> IndexFormat:
    automatic: IndexEncoding = "float32" if scope.ops.dtype == np.float32 else "fp8"
    encoding = automatic if scope.indexer_dtype == "auto" else scope.indexer_dtype
    if shape.head_dim not in (32, 64, 128):
        raise CheckpointError(f"config.json: index_head_dim is {shape.head_dim}, not 32, 64 or 128")
    # As in the models' own inference code: V4 applies the transform only for four bits.
    hadamard = encoding == "mxfp4" or (encoding == "fp8" and shape.ratio == 1)
    return IndexFormat(shape.head_dim, encoding, hadamard)

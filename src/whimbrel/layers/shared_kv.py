"""Attention that computes no keys or values, and reads those that an earlier layer cached."""

from dataclasses import dataclass

import numpy as np

from whimbrel.distributed.ranks import widen
from whimbrel.layers.attention import Attention, AttentionShape
from whimbrel.layers.linear import Linear, OutputProjection
from whimbrel.layers.scope import Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.mla import PartialRope
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor


@dataclass(frozen=True)
class SharedKvShape:
    """The mixer of a layer with `cache_of`, once the layer that it names is built."""

    attention: AttentionShape
    source: Attention

    @property
    def hidden(self) -> int:
        return self.attention.hidden

    def check(self) -> None:
        self.attention.check()

    def build(self, layer: Scope, input_norm: Norm) -> "SharedKvAttention":
        return SharedKvAttention(layer / "self_attn", self.attention, self.source)


class SharedKvAttention:
    """Attention from a layer's own queries to the cache of `source`, which has the same shape.

    Queries get a norm for each head, and RoPE on the whole head.
    """

    def __init__(self, scope: Scope, shape: AttentionShape, source: Attention) -> None:
        self._ops, self._source = scope.ops, source
        assert shape.rope and shape.head_norm
        for name in ("k_proj", "v_proj", "k_norm"):  # which some checkpoints still hold
            (scope / name).skip()
        own = scope.ranks.replica.place.heads(shape.heads, "attention heads")
        width, span = shape.heads * shape.head_dim, widen(own, shape.head_dim)
        self._query = Linear(
            scope / "q_proj", width, shape.hidden, bias=shape.qkv_bias, outputs=span
        )
        self._output = OutputProjection(
            scope / "o_proj", shape.hidden, width, span, bias=shape.output_bias
        )
        gain = (scope / "q_norm.weight").array(shape.head_dim) + shape.head_norm.offset
        gains = np.tile(gain, (own.stop - own.start, 1))
        self._norm = Norm(scope.ops.upload(gains), shape.head_norm.eps)
        self._rope = PartialRope(scope.rope_table(shape.rope, shape.head_dim), interleaved=False)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Attend: `[tokens, hidden]` → the same. `batch` may come from `Batch.for_outputs`."""
        ops, flat = self._ops, self._ops.norm.rms_norm(self._query(x), self._norm)
        q = ops.view(flat, (x.shape[0], *self._norm.weight.shape))
        ops.mla.rotate(q, batch.positions, self._rope)
        return self._output(ops.view(self._source.read_cache(q, batch), flat.shape))

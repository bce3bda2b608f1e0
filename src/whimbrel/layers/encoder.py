"""The layers of an encoder, and the attention through which a decoder reads its output."""

from dataclasses import replace

from whimbrel.core.cache import CacheSpec
from whimbrel.layers.attention import Attention, AttentionShape
from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import Cache, Scope
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch, whole_request
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Dense, Packed


def pack_convolution(scope: Scope, outputs: int, inputs: int, kernel_size: int) -> Packed:
    """Load a 1-D convolution as a matrix `[outputs, kernel_size · inputs]` over adjacent rows."""
    values = (scope / "weight").array(outputs, inputs, kernel_size).transpose(0, 2, 1)
    return scope.ops.linear.pack(
        [Dense(values.reshape(outputs, -1), (scope / "bias").array(outputs))]
    )


class BidirectionalAttention(Attention):
    """A text encoder's attention, for many whole requests. Its layers can share one cache."""

    def __init__(self, scope: Scope, shape: AttentionShape, input_norm: Norm, cache: Cache) -> None:
        unscaled = replace(scope, kv_cache_dtype="auto")
        super().__init__(unscaled, replace(shape, causal=False), input_norm, cache)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Attend within each request: `[tokens, hidden]` → the same."""
        ops, shape, tokens = self._ops, self._shape, x.shape[0]
        parts = zip(self._qkv(x), self._heads, strict=True)
        qkv = [ops.view(part, (tokens, heads, shape.head_dim)) for part, heads in parts]
        mixed = ops.attention.encoder_attention(
            qkv, self._rotary, self._cache.storage, batch, shape.scale, shape.window
        )
        return self._output(ops.view(mixed, (tokens, self._heads[0] * shape.head_dim)))


class EncoderAttention:
    """Builds an encoder's bidirectional attention layers, for inputs of `length` rows.

    One input is encoded at a time, so all layers share a batch and a cache.
    """

    def __init__(self, ops: Backend, shape: AttentionShape, length: int) -> None:
        self._shape = replace(shape, causal=False)
        spec = CacheSpec((2, shape.kv_heads, shape.head_dim), ops.dtype.name)
        pages = range(-(-length // ops.page_size))
        self._cache = Cache(spec, ops.attention.allocate_cache(spec, len(pages)))
        self.batch = whole_request(ops.upload, pages, ops.page_size, length)

    def load(self, scope: Scope, input_norm: Norm) -> Attention:
        unscaled = replace(scope, kv_cache_dtype="auto")
        return Attention(unscaled, self._shape, input_norm, self._cache)


class CrossAttention(Attention):
    """A decoder's attention to its request's encoder output, which has `length` rows."""

    def __init__(self, scope: Scope, shape: AttentionShape, source_norm: Norm, length: int) -> None:
        spec = CacheSpec((2, shape.kv_heads, shape.head_dim), scope.cache_dtype)
        cache = scope.declare_cache(replace(spec, kind="encoder", length=length))
        super().__init__(scope, replace(shape, causal=False), source_norm, cache)
        self._query = Linear(scope / "q_proj", shape.heads * shape.head_dim, shape.hidden)

    def write(self, source: Tensor, batch: Batch) -> None:
        """Cache the keys and values of an encoder's output `[length, hidden]`."""
        self._store(self._qkv(source), batch)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Attend to what `write` cached: `[tokens, hidden]` → the same."""
        q = self._ops.view(self._query(x), (x.shape[0], self._heads[0], self._shape.head_dim))
        return self._attend(q, self._cache.view(batch))

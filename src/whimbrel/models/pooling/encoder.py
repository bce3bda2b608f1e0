"""The config keys and the attention that all bidirectional text encoders share."""

from collections.abc import Callable
from dataclasses import replace

from whimbrel.core.cache import CacheSpec
from whimbrel.layers.attention import Attention, AttentionShape
from whimbrel.layers.scope import Scope
from whimbrel.models.base import LayerCount, Size
from whimbrel.models.pooling.base import PoolingConfig
from whimbrel.ops.norm import Norm


class EncoderConfig(PoolingConfig, frozen=True, kw_only=True):
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: Size

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")
        self.attention.check()
        super().__post_init__()

    @property
    def attention(self) -> AttentionShape:
        heads, size = self.num_attention_heads, self.hidden_size // self.num_attention_heads
        return AttentionShape(
            hidden=self.hidden_size,
            heads=heads,
            kv_heads=heads,
            head_dim=size,
            scale=size**-0.5,
            rope=None,
            causal=False,
        )

    def attention_loader(self, scope: Scope) -> Callable[[Scope, AttentionShape, Norm], Attention]:
        """Declare one cache for all layers, since each needs its keys only while it runs."""
        entry = 2, self.attention.kv_heads, self.attention.head_dim
        cache = scope.declare_cache(CacheSpec(entry, scope.ops.dtype.name))
        return lambda module, shape, norm: Attention(
            replace(module, kv_cache_dtype="auto"), shape, norm, cache
        )

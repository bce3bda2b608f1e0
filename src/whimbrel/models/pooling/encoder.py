"""The config keys and the attention that all bidirectional text encoders share."""

from whimbrel.core.cache import CacheSpec
from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.scope import Cache, Scope
from whimbrel.models.base import LayerCount, Size
from whimbrel.models.pooling.base import PoolingConfig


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
        )

    def declare_cache(self, scope: Scope) -> Cache:
        """Declare one cache for all layers, since each needs its keys only while it runs."""
        entry = 2, self.attention.kv_heads, self.attention.head_dim
        return scope.declare_cache(CacheSpec(entry, scope.ops.dtype.name))

"""Gemma 4's config keys, and the layers that they describe."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import msgspec

from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.linear import MlpShape
from whimbrel.layers.rope import Positive, Rope, read_rope, rope_groups
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Count, LayerCount, Model, Size
from whimbrel.models.decoder import Scales, WindowedConfig
from whimbrel.models.gemma4.decoder import Gemma4Decoder
from whimbrel.models.gemma4.layers import DenseBlock, MoeBlock, ParallelExpertShape
from whimbrel.ops.activation import GELU_TANH
from whimbrel.ops.moe import Routing

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_PATTERN = 6  # without `layer_types`, every sixth layer has full attention

LayerIndex = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,9}$")]  # may have leading zeros


class HeadSizes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys that an entry of `per_layer_config` may override."""

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(WindowedConfig, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = ()
    default_positions: ClassVar[int] = 131_072
    overflows_float16: ClassVar[bool] = True

    vocab_size: Size = 262_144
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 30
    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    sliding_window: Size = 512
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None  # text stays causal
    local_rope: Rope

    # Full layers. Newer files give their sizes in `per_layer_config`, which then counts alone.
    attention_k_eq_v: bool = False
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None  # only with `attention_k_eq_v`
    per_layer_config: dict[LayerIndex, HeadSizes] | None = None

    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False  # in those layers

    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Count = 262_144

    enable_moe_block: bool = False
    num_experts: Count = 0
    top_k_experts: Count = 0
    moe_intermediate_size: Count = 0

    def __post_init__(self) -> None:
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        if self.enable_moe_block:
            for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
                if not getattr(self, key):
                    raise ValueError(f"enable_moe_block needs {key}")
            if self.top_k_experts > self.num_experts:
                raise ValueError(f"top_k_experts is more than the {self.num_experts} experts")
        if any(int(index) >= self.num_hidden_layers for index in self.per_layer_config or ()):
            raise ValueError("per_layer_config names a layer past num_hidden_layers")
        super().__post_init__()

    @classmethod
    def derive(cls, config: Json) -> Json:
        """Read the RoPEs of the full and of the windowed layers."""
        if config.get("rope_scaling"):
            raise CheckpointError("config.json: Gemma 4 takes rope_parameters, not rope_scaling")
        full, local = rope_groups(config)
        full = config | {"rope_parameters": full or _FULL_ROPE}
        return {
            "rope": read_rope(full, 1_000_000.0, cls.default_positions),
            "local_rope": read_rope(
                config | {"rope_parameters": local}, 10_000.0, cls.default_positions
            ),
            "hidden_act": "silu",  # an older key, which is not read
        }

    @staticmethod
    def tensor_name(stored: str) -> str:
        """Also accept `moe.experts`, under which some quantised files keep the experts."""
        return WindowedConfig.tensor_name(stored).replace(".moe.experts.", ".experts.")

    @property
    def scales(self) -> Scales:
        return Scales(embedding=self.hidden_size**0.5, logit_cap=self.final_logit_softcapping)

    def layer(self, index: int) -> LayerSpec:
        attention, cache_of = self._attention(index), self._cache_of(index)
        if cache_of is not None and self._attention(cache_of) != attention:
            raise ValueError(f"per_layer_config: layer {index} differs from the one that it reads")
        is_wide = self.use_double_wide_mlp and cache_of is not None
        inner = self.intermediate_size * (2 if is_wide else 1)
        mlp = MlpShape(hidden=self.hidden_size, inner=inner, activation=GELU_TANH)
        if not self.enable_moe_block:
            return LayerSpec(attention, mlp, DenseBlock, cache_of)
        experts = ParallelExpertShape(
            hidden=self.hidden_size,
            inner=self.moe_intermediate_size,
            num_experts=self.num_experts,
            routing=Routing(self.top_k_experts, normalize=True),
            activation=GELU_TANH,
            names=(),
            router_names=("router.proj",),
            mlp=mlp,
            norm=self.norm,
        )
        return LayerSpec(attention, experts, MoeBlock, cache_of)

    def build(self, scope: Scope) -> Model:
        table = self.vocab_size_per_layer_input, self.hidden_size_per_layer_input
        return Gemma4Decoder(self, scope, *table)

    def _is_full(self, index: int) -> bool:
        """Whether a layer has full attention. The last always has, as in transformers."""
        slides = self.slides(index, default=(index + 1) % _PATTERN != 0)
        return not slides or index == self.num_hidden_layers - 1

    def _head_sizes(self, index: int) -> HeadSizes:
        if self.per_layer_config is not None:
            entries = self.per_layer_config.items()
            return next((sizes for key, sizes in entries if int(key) == index), HeadSizes())
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return HeadSizes(self.global_head_dim, kv_heads) if self._is_full(index) else HeadSizes()

    def _attention(self, index: int) -> AttentionShape:
        is_full, sizes = self._is_full(index), self._head_sizes(index)
        return replace(
            self.attention,
            kv_heads=sizes.num_key_value_heads or self.num_key_value_heads,
            head_dim=sizes.head_dim or self.head_dim,
            scale=1.0,
            window=None if is_full else self.sliding_window,
            rope=self.rope if is_full else self.local_rope,
            bidirectional_images=not is_full and self.use_bidirectional_attention == "vision",
            head_norm=self.norm,
            value_norm_eps=self.rms_norm_eps,
            has_v_proj=not (is_full and self.attention_k_eq_v),
        )

    def _cache_of(self, index: int) -> int | None:
        """For a layer that shares its KV cache, the last unshared layer of the same type."""
        unshared = self.num_hidden_layers - self.num_kv_shared_layers
        if index < unshared:
            return None
        for source in reversed(range(unshared)):
            if self._is_full(source) == self._is_full(index):
                return source
        raise ValueError(f"num_kv_shared_layers leaves layer {index} no cache of its type to read")


class Gemma4UnifiedConfig(Gemma4Config, frozen=True, kw_only=True):
    """The text model of the Gemma 4 without encoders: no experts, and no per-layer embeddings."""

    default_positions: ClassVar[int] = 262_144

    sliding_window: Size = 1024
    hidden_size_per_layer_input: Literal[0] = 0

    def __post_init__(self) -> None:
        if self.enable_moe_block:
            raise ValueError("enable_moe_block is not supported in gemma4_unified")
        super().__post_init__()

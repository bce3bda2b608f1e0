"""Gemma 2 and 3: windows mixed with full layers, GELU, and a norm after each branch as well."""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.checkpoint.base import Json
from whimbrel.layers.blocks import Block, LayerSpec
from whimbrel.layers.linear import MlpShape
from whimbrel.layers.rope import Positive, Rope, read_rope, rope_groups
from whimbrel.layers.scope import NormKind
from whimbrel.models.base import LayerCount, Size
from whimbrel.models.decoder import Scales, WindowedConfig
from whimbrel.ops.activation import GELU_TANH
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class SandwichBlock(Block):
    """A block with a norm before each branch, and another on each branch's output."""

    norm_names = (
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    )

    def _after_mixer(self, x: Tensor, mixed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        norm, (after_mixer, before_mlp, after_mlp) = self._ops.norm, self._norms
        x = norm.add_rms_norm(norm.rms_norm(mixed, after_mixer), residual, before_mlp, self._scale)
        return norm.rms_norm(self._mlp(x, batch), after_mlp)


class GemmaConfig(WindowedConfig, frozen=True, kw_only=True):
    """The keys, norms and MLP that Gemma 2 and 3 share."""

    nullable: ClassVar[tuple[str, ...]] = (
        "sliding_window",
        "attn_logit_softcapping",
        "final_logit_softcapping",
    )

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Size = 2  # every n-th layer has full attention
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is for embeddings, not for generating")

    @classmethod
    def derive(cls, config: Json) -> Json:
        return super().derive(config) | {"hidden_act": "silu"}  # an older key, which is not read

    @property
    def scales(self) -> Scales:
        return Scales(embedding=self.hidden_size**0.5, logit_cap=self.final_logit_softcapping)

    @property
    def norm(self) -> NormKind:
        return NormKind(self.rms_norm_eps, offset=1.0)

    @property
    def mlp(self) -> MlpShape:
        return MlpShape(hidden=self.hidden_size, inner=self.intermediate_size, activation=GELU_TANH)


class Gemma2Config(GemmaConfig, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 8192

    vocab_size: Size = 256_000
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    def layer(self, index: int) -> LayerSpec:
        attention = replace(
            self.attention,
            scale=self.query_pre_attn_scalar**-0.5,
            window=self.window(index, default=(index + 1) % self.sliding_window_pattern != 0),
            soft_cap=self.attn_logit_softcapping,
        )
        return LayerSpec(attention, self.mlp, SandwichBlock)


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    overflows_float16: ClassVar[bool] = True

    vocab_size: Size = 262_208
    sliding_window_pattern: Size = 6
    local_rope: Rope

    @classmethod
    def derive(cls, config: Json) -> Json:
        """Read the two RoPEs. That of the windowed layers ignores `rope_scaling`."""
        full, local = rope_groups(config)
        full = config | {"rope_parameters": full}
        local = config | {"rope_parameters": local, "rope_scaling": None}
        local["rope_theta"] = config.get("rope_local_base_freq")
        return {
            "rope": read_rope(full, 1_000_000.0, 131_072),
            "local_rope": read_rope(local, 10_000.0, 131_072),
            "hidden_act": "silu",
        }

    def layer(self, index: int) -> LayerSpec:
        slides = self.slides(index, default=(index + 1) % self.sliding_window_pattern != 0)
        attention = replace(
            self.attention,
            scale=self.query_pre_attn_scalar**-0.5,
            window=self.sliding_window if slides else None,
            rope=self.local_rope if slides else self.rope,
            head_norm=self.norm,
            bidirectional_images=True,
        )
        return LayerSpec(attention, self.mlp, SandwichBlock)

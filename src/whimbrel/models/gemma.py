"""Gemma 2 and 3: windows mixed with full layers, GELU, and a norm after each branch as well."""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.linear import GatedMlp
from whimbrel.layers.rope import Positive, Rope, read_rope
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.models.base import Size
from whimbrel.models.llama import Block, Branch, Llama, Scales, WindowedConfig
from whimbrel.ops.activation import GELU_TANH

_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


class GemmaConfig(WindowedConfig, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = (
        "sliding_window",
        "attn_logit_softcapping",
        "final_logit_softcapping",
    )

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Size = 2  # one layer in so many is full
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

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def attention(self, layer: int) -> AttentionShape:
        return replace(super().attention(layer), scale=self.query_pre_attn_scalar**-0.5)


class Gemma2Config(GemmaConfig, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 8192

    vocab_size: Size = 256_000
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    def attention(self, layer: int) -> AttentionShape:
        shape = super().attention(layer)
        return replace(shape, variant=replace(shape.variant, soft_cap=self.attn_logit_softcapping))


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    vocab_size: Size = 262_208
    sliding_window_pattern: Size = 6
    local_rope: Rope

    @classmethod
    def derive(cls, config: Json) -> Json:
        """Windowed layers have their own RoPE, which is never stretched."""
        both = config.get("rope_parameters")
        both = both if isinstance(both, dict) else {}
        # Some releases of transformers save a flat group's defaults beside the two.
        given = {name for name, value in both.items() if value not in (None, "default")}
        if unknown := given - {"full_attention", "sliding_attention"}:
            raise CheckpointError(
                f"config.json: rope_parameters has {min(unknown)!r:.60}, where Gemma 3 needs "
                "full_attention and sliding_attention"
            )
        full = config | {"rope_parameters": both.get("full_attention")}
        local = config | {"rope_parameters": both.get("sliding_attention"), "rope_scaling": None}
        local["rope_theta"] = config.get("rope_local_base_freq")
        return {
            "rope": read_rope(full, 1_000_000.0, 131_072),
            "local_rope": read_rope(local, 10_000.0, 131_072),
            "hidden_act": "silu",
        }

    def attention(self, layer: int) -> AttentionShape:
        rope = self.local_rope if self.slides(layer) else self.rope
        return replace(super().attention(layer), rope=rope, head_norm=self.norm)


class Gemma2(Llama):
    Config: ClassVar[type[GemmaConfig]] = Gemma2Config

    @classmethod
    def load_block(cls, config: GemmaConfig, layer: Scope, index: int) -> Block:
        ops, hidden = layer.ops, config.hidden_size
        norms = [(layer / f"{name}_layernorm").norm(hidden, config.norm) for name in _NORMS]
        attention = cls.load_attention(config, layer, index, norms[0])
        mlp = cls.load_mlp(config, layer, index)
        return Block(
            ops,
            norms[0],
            lambda x, batch: ops.norm.rms_norm(attention(x, batch), norms[1]),
            norms[2],
            lambda x, batch: ops.norm.rms_norm(mlp(x, batch), norms[3]),
        )

    @classmethod
    def load_mlp(cls, config: GemmaConfig, layer: Scope, index: int) -> Branch:
        return GatedMlp(layer / "mlp", config.hidden_size, config.intermediate_size, GELU_TANH)


class Gemma3(Gemma2):
    Config = Gemma3Config
    overflows_float16 = True

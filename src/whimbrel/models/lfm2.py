"""LFM2 and LFM2-MoE: gated short convolutions, with attention in some layers."""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.linear import MlpShape
from whimbrel.layers.rope import Positive
from whimbrel.layers.short_conv import ShortConvShape
from whimbrel.models.base import Count, Size, Taps
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.options import Options
from whimbrel.ops.moe import Routing

_MODULES = {
    "embedding_norm": "norm",  # despite its name, the final one
    "expert_bias": "gate.e_score_correction_bias",
    "feed_forward": "mlp",
    "ffn_norm": "post_attention_layernorm",
    "k_layernorm": "k_norm",
    "operator_norm": "input_layernorm",
    "q_layernorm": "q_norm",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}


class Lfm2BaseConfig(DecoderConfig, frozen=True, kw_only=True):
    """The keys that both families share."""

    default_theta: ClassVar[float] = 1_000_000.0
    default_positions: ClassVar[int] = 128_000
    fixed: ClassVar[Options] = {"block_use_swiglu": (True,), "use_pos_enc": (True,)}
    aliases: ClassVar[dict[str, str]] = {
        "block_ff_dim": "intermediate_size",
        "norm_eps": "rms_norm_eps",
        "tie_embedding": "tie_word_embeddings",
    }

    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    layer_types: tuple[Literal["conv", "full_attention"], ...] | None = None
    full_attn_idxs: frozenset[int] | None = None  # the older form of `layer_types`
    conv_L_cache: Taps = 3
    conv_bias: bool = False

    def __post_init__(self) -> None:
        self.check_per_layer(layer_types=self.layer_types)
        super().__post_init__()

    @staticmethod
    def tensor_name(stored: str) -> str:
        return ".".join(_MODULES.get(part, part) for part in stored.split("."))

    def layer_mlp(self, index: int) -> MlpShape | ExpertShape:
        raise NotImplementedError

    def layer(self, index: int) -> LayerSpec:
        if self.layer_types is None:
            attends = self.full_attn_idxs is None or index in self.full_attn_idxs
        else:
            attends = self.layer_types[index] == "full_attention"
        conv = ShortConvShape(hidden=self.hidden_size, taps=self.conv_L_cache, bias=self.conv_bias)
        attention = replace(self.attention, head_norm=self.norm)
        return LayerSpec(attention if attends else conv, self.layer_mlp(index))


class Lfm2Config(Lfm2BaseConfig, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = ("block_ffn_dim_multiplier",)

    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256

    def layer_mlp(self, index: int) -> MlpShape:
        inner = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            inner = 2 * inner // 3
            if self.block_ffn_dim_multiplier is not None:
                inner = int(self.block_ffn_dim_multiplier * inner)
                inner += -inner % self.block_multiple_of
        return replace(self.mlp, inner=inner)


class Lfm2MoeConfig(Lfm2BaseConfig, frozen=True, kw_only=True):
    num_dense_layers: Count = 2
    moe_intermediate_size: Size = 1792
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    norm_topk_prob: bool = True  # transformers adds 1e-6 to the sum, which 16 bits round away
    routed_scaling_factor: float = 1.0
    use_expert_bias: bool = True

    def layer_mlp(self, index: int) -> MlpShape | ExpertShape:
        if index < self.num_dense_layers:
            return self.mlp
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.moe_intermediate_size,
            num_experts=self.num_experts,
            routing=Routing(
                self.num_experts_per_tok, self.norm_topk_prob, "sigmoid", self.routed_scaling_factor
            ),
            correction_bias=self.use_expert_bias,
        )

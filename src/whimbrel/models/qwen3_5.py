"""Qwen3.5 and Qwen3-Next: Gated DeltaNet, with gated attention in every fourth layer."""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.delta_net import DeltaNetShape
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.linear import MlpShape
from whimbrel.layers.scope import NormKind
from whimbrel.models.base import Count, Size, Taps
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.options import Options
from whimbrel.ops.moe import Routing


class Qwen35Config(DecoderConfig, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 32_768
    default_rotary_factor: ClassVar[float | None] = 0.25
    interleaves_projections: ClassVar[bool] = False
    fixed: ClassVar[Options] = {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")}

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    mtp_num_hidden_layers: Count = 0
    mtp_use_dedicated_embeddings: bool = False

    def __post_init__(self) -> None:
        self.check_per_layer(layer_types=self.layer_types)
        super().__post_init__()

    @property
    def norm(self) -> NormKind:
        return NormKind(self.rms_norm_eps, offset=1.0)

    @property
    def attention(self) -> AttentionShape:
        return replace(super().attention, head_norm=self.norm, output_gate=True)

    @property
    def delta_net(self) -> DeltaNetShape:
        return DeltaNetShape(
            hidden=self.hidden_size,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps,
            interleaved=self.interleaves_projections,
        )

    def layer_mlp(self, index: int) -> MlpShape | ExpertShape:
        return self.mlp

    def layer(self, index: int) -> LayerSpec:
        if index >= self.num_hidden_layers:  # the MTP layer
            attends = True
        elif self.layer_types is None:
            attends = (index + 1) % self.full_attention_interval == 0
        else:
            attends = self.layer_types[index] == "full_attention"
        return LayerSpec(self.attention if attends else self.delta_net, self.layer_mlp(index))


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    num_key_value_heads: Size | None = 2
    intermediate_size: Size = 5632
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def layer_mlp(self, index: int) -> MlpShape | ExpertShape:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return self.mlp
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.moe_intermediate_size,
            num_experts=self.num_experts,
            routing=Routing(self.num_experts_per_tok, self.norm_topk_prob),
            shared_inner=self.shared_expert_intermediate_size,
            shared_name="mlp.shared_expert",
            shared_gate_name="mlp.shared_expert_gate",
        )


class Qwen3NextConfig(Qwen35MoeConfig, frozen=True, kw_only=True):
    interleaves_projections: ClassVar[bool] = True

    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    mtp_num_hidden_layers: Count = 1  # published files hold one, and do not declare it

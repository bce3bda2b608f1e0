"""Granite: Llama with four fixed multipliers. Granite-MoE adds experts, and Granite 4 Mamba-2."""

import math
from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.mamba import MambaShape
from whimbrel.layers.rope import Positive
from whimbrel.models.base import Count, Size, Taps
from whimbrel.models.decoder import Scales, WindowedConfig
from whimbrel.models.options import Options
from whimbrel.ops.moe import Routing


class GraniteConfig(WindowedConfig, frozen=True, kw_only=True):
    sliding_window: Size | None = None
    embedding_multiplier: float = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    @property
    def scales(self) -> Scales:
        return Scales(self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling)

    def layer(self, index: int) -> LayerSpec:
        window = self.window(index, default=True)
        attention = replace(self.attention, window=window, scale=self.attention_multiplier)
        return LayerSpec(attention, self.mlp)


class GraniteMoeConfig(GraniteConfig, frozen=True, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2
    shared_intermediate_size: Count = 0

    def layer(self, index: int) -> LayerSpec:
        experts = ExpertShape(
            hidden=self.hidden_size,
            inner=self.intermediate_size,
            num_experts=self.num_local_experts,
            routing=Routing(self.num_experts_per_tok, normalize=True),
            shared_inner=self.shared_intermediate_size,
            names=("block_sparse_moe",),
            router_names=("router.layer", "router"),
            shared_name="shared_mlp",
        )
        return super().layer(index)._replace(mlp=experts)


class GraniteHybridConfig(GraniteMoeConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Options] = {"normalization_function": ("rmsnorm",), "sliding_window": ()}
    aliases: ClassVar[dict[str, str]] = {"layer_types": "layers_block_type"}

    layers_block_type: tuple[
        Literal["mamba", "linear_attention", "attention", "full_attention"], ...
    ]
    position_embedding_type: Literal["nope", "rope"] = "nope"
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Size = 1024
    mamba_n_heads: Size = 128
    mamba_d_head: Size | Literal["auto"] = "auto"
    mamba_expand: Size = 2
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: Taps = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[float, float] = (0.0, math.inf)

    def __post_init__(self) -> None:
        self.check_per_layer(layer_types=self.layers_block_type)
        head_dim, rest = divmod(self.mamba_expand * self.hidden_size, self.mamba_n_heads)
        if rest or self.mamba_d_head not in ("auto", head_dim):
            raise ValueError("mamba_n_heads × mamba_d_head is not mamba_expand × hidden_size")
        super().__post_init__()

    @property
    def mamba(self) -> MambaShape:
        return MambaShape(
            hidden=self.hidden_size,
            heads=self.mamba_n_heads,
            head_dim=self.mamba_expand * self.hidden_size // self.mamba_n_heads,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            eps=self.rms_norm_eps,
            conv_bias=self.mamba_conv_bias,
            bias=self.mamba_proj_bias,
            time_step_limit=self.time_step_limit,
        )

    @property
    def attention(self) -> AttentionShape:
        rope = self.rope if self.position_embedding_type == "rope" else None
        return replace(super().attention, rope=rope)

    def layer(self, index: int) -> LayerSpec:
        spec = super().layer(index)
        if self.layers_block_type[index] in ("mamba", "linear_attention"):
            spec = spec._replace(mixer=self.mamba)
        if self.num_local_experts:
            return spec
        shared = replace(self.mlp, inner=self.shared_intermediate_size, name="shared_mlp")
        return spec._replace(mlp=shared)

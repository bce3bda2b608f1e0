"""Granite: Llama with four fixed multipliers. Granite-MoE adds experts, perhaps a shared one."""

from dataclasses import replace

from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.rope import Positive
from whimbrel.models.base import Count, Size
from whimbrel.models.decoder import Scales, WindowedConfig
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

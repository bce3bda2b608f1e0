"""GLM-4.5 to 4.7: DeepSeek-V3's experts and MTP layer, with GQA or, in the Flash model, MLA."""

from dataclasses import replace
from typing import ClassVar

from whimbrel.layers.blocks import LayerSpec
from whimbrel.models.base import Count, Size
from whimbrel.models.deepseek import DeepseekMoeConfig, DeepseekV3Config


class Glm4MoeConfig(DeepseekMoeConfig, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 131_072
    default_rotary_factor: ClassVar[float | None] = 0.5

    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1408
    n_routed_experts: Size = 128

    def layer(self, index: int) -> LayerSpec:
        norm = self.norm if self.use_qk_norm else None
        attention = replace(self.attention, output_bias=False, head_norm=norm)
        return LayerSpec(attention, self.mlp_or_experts(index))


class Glm4MoeLiteConfig(DeepseekV3Config, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 202_752

    rms_norm_eps: float = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1536
    n_routed_experts: Size = 64
    num_experts_per_tok: Size = 4
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 1.8

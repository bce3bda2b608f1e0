"""DeepSeek-V2 and V3: latent attention, and many small experts beside shared ones.

V3.2 adds an indexer, so that attention reads only the best keys. GLM's DSA models are V3.2 with
another RoPE in the indexer, and layers that reuse an earlier layer's choice.
"""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.layers.expert_stacks import ExpertShape
from whimbrel.layers.experts import Experts
from whimbrel.layers.indexer import IndexerShape
from whimbrel.layers.latent import LatentAttention, LatentShape
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Count, Size, Tap
from whimbrel.models.llama import Branch, Llama, LlamaConfig
from whimbrel.ops.activation import SILU
from whimbrel.ops.batch import Batch
from whimbrel.ops.moe import Routing
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor


class DeepseekV2Config(LlamaConfig, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = ("q_lora_rank",)

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True

    first_k_dense_replace: Count = 0
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size = 1407
    n_routed_experts: Size = 64
    n_shared_experts: Count = 2
    num_experts_per_tok: Size = 6
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 1.0
    num_nextn_predict_layers: Count = 0

    def __post_init__(self) -> None:
        if self.qk_rope_head_dim % 2:
            raise ValueError(f"RoPE needs an even qk_rope_head_dim, not {self.qk_rope_head_dim}")
        self.experts.check()

    def latent(self, layer: int) -> LatentShape:
        return LatentShape(
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent=self.kv_lora_rank,
            plain=self.qk_nope_head_dim,
            rotary=self.qk_rope_head_dim,
            value=self.v_head_dim,
            rope=self.rope,
            interleaved=self.rope_interleave,
            bias=self.attention_bias,
        )

    @property
    def routing(self) -> Routing:
        plain = Routing(self.num_experts_per_tok, False, scale=self.routed_scaling_factor)
        if self.topk_method == "greedy":
            return plain
        return replace(plain, groups=self.n_group, kept_groups=self.topk_group)

    @property
    def experts(self) -> ExpertShape:
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.moe_intermediate_size,
            count=self.n_routed_experts,
            routing=self.routing,
            activation=SILU,
        )

    def has_experts(self, layer: int) -> bool:
        if layer < len(self.mlp_layer_types):
            return self.mlp_layer_types[layer] == "sparse"
        return layer >= self.first_k_dense_replace


class DeepseekV3Config(DeepseekV2Config, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 4096

    first_k_dense_replace: Count = 3
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: float = 2.5
    norm_topk_prob: bool = True
    scoring_func: Literal["sigmoid"] = "sigmoid"

    @property
    def routing(self) -> Routing:
        rule = self.num_experts_per_tok, self.norm_topk_prob, self.scoring_func
        return Routing(*rule, self.routed_scaling_factor, self.n_group, self.topk_group)


class DeepseekV32Config(DeepseekV3Config, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = ()
    default_positions: ClassVar[int] = 163_840

    index_topk: Size = 2048
    index_head_dim: Size = 128
    index_n_heads: Size = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.qk_rope_head_dim > self.index_head_dim:
            raise ValueError("qk_rope_head_dim is more than index_head_dim")

    def latent(self, layer: int) -> LatentShape:
        assert self.q_lora_rank
        indexer = IndexerShape(
            hidden=self.hidden_size,
            query_rank=self.q_lora_rank,
            heads=self.index_n_heads,
            width=self.index_head_dim,
            count=self.index_topk,
            interleaved=False,
        )
        return replace(super().latent(layer), indexer=indexer)


class GlmDsaConfig(DeepseekV32Config, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 202_752

    rms_norm_eps: float = 1e-5
    q_lora_rank: Size | None = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size = 1
    topk_group: Size = 1
    index_n_heads: Size = 32
    indexer_types: tuple[Literal["full", "shared"], ...] = ()
    index_topk_pattern: str | tuple[Literal["full", "shared"], ...] = ()  # or F and S
    index_topk_freq: Size = 1
    index_skip_topk_offset: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.latent(0).reuses_choice:
            raise ValueError("the first layer's indexer cannot be shared")

    def latent(self, layer: int) -> LatentShape:
        shape, kinds = super().latent(layer), self.indexer_types or self.index_topk_pattern
        if kinds or layer >= self.num_hidden_layers:  # the MTP layer chooses for itself
            shared = layer < len(kinds) and kinds[layer] in ("shared", "S")
        else:
            shared = max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq != 0
        assert shape.indexer
        indexer = None if shared else replace(shape.indexer, interleaved=True)
        return replace(shape, indexer=indexer, reuses_choice=shared)


class DeepseekV2(Llama):
    Config: ClassVar[type[DeepseekV2Config]] = DeepseekV2Config
    has_experts = True

    def __init__(self, config: DeepseekV2Config, scope: Scope) -> None:
        super().__init__(config, scope)
        # MTP layers follow the last. Their tensors tell, since configs often do not count them.
        index = config.num_hidden_layers
        while scope.checkpoint.shape_of(f"model.layers.{index}.enorm.weight"):
            (scope / "model.layers" / index).skip()
            index += 1

    @classmethod
    def load_attention(
        cls, config: DeepseekV2Config, layer: Scope, index: int, input_norm: Norm
    ) -> Branch:
        return LatentAttention(layer / "self_attn", config.latent(index))

    @classmethod
    def load_mlp(cls, config: DeepseekV2Config, layer: Scope, index: int) -> Branch:
        if not config.has_experts(index):
            return super().load_mlp(config, layer, index)
        block, shape = layer / "mlp", config.experts
        shared = block / "shared_experts", shape.inner * config.n_shared_experts
        if shape.routing.scoring == "sigmoid":
            bias = layer.ops.upload((block / "gate.e_score_correction_bias").array(shape.count))
            shape = replace(shape, routing=replace(shape.routing, bias=bias))
        return Experts(block, block / "gate", shape, shared)

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        return super().__call__(batch.fresh(), tap)


class DeepseekV3(DeepseekV2):
    Config = DeepseekV3Config


class DeepseekV32(DeepseekV2):
    Config = DeepseekV32Config


class GlmDsa(DeepseekV2):
    Config = GlmDsaConfig

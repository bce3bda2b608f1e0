"""DeepSeek-V2 and V3: multi-head latent attention (MLA), and routed experts beside shared ones.

V3.2 adds an indexer, so that attention reads only the top-k keys. GLM's DSA models are V3.2 with
interleaved RoPE in the indexer, and layers that reuse an earlier layer's top-k. Kimi K2 is V3 at
other sizes.
"""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.indexer import IndexerShape
from whimbrel.layers.latent import LatentShape
from whimbrel.layers.linear import MlpShape
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Count, Model, Size
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.options import Options
from whimbrel.ops.moe import Routing


class DeepseekMoeConfig(DecoderConfig, frozen=True, kw_only=True):
    """The keys of DeepSeek-V3's experts and MTP layer, for any kind of attention."""

    fixed: ClassVar[Options] = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}

    first_k_dense_replace: Count = 3
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = True
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 1.0
    num_nextn_predict_layers: Count = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_nextn_predict_layers:
            self.layer(self.num_hidden_layers).check()  # the MTP layer

    @property
    def routing(self) -> Routing:
        rule = self.num_experts_per_tok, self.norm_topk_prob
        return Routing(*rule, "sigmoid", self.routed_scaling_factor, self.n_group, self.topk_group)

    def mlp_or_experts(self, index: int) -> MlpShape | ExpertShape:
        """A dense MLP for the first layers, and routed and shared experts for the others."""
        types = self.mlp_layer_types
        if types[index] == "dense" if index < len(types) else index < self.first_k_dense_replace:
            return self.mlp
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.moe_intermediate_size,
            num_experts=self.n_routed_experts,
            routing=self.routing,
            correction_bias=self.routing.scoring == "sigmoid",
            shared_inner=self.moe_intermediate_size * self.n_shared_experts,
        )

    def build(self, scope: Scope) -> Model:
        # MTP layers follow the last. Find them by their tensors: configs often do not count them.
        index = self.num_hidden_layers
        while scope.checkpoint.shape_of(f"model.layers.{index}.enorm.weight"):
            (scope / "model.layers" / index).skip()
            index += 1
        return super().build(scope)


class DeepseekV3Config(DeepseekMoeConfig, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = ("q_lora_rank",)
    default_positions: ClassVar[int] = 4096

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: float = 2.5

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.mla, self.mlp_or_experts(index))

    @property
    def mla(self) -> LatentShape:
        return LatentShape(
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            q_lora_rank=self.q_lora_rank,
            kv_lora_rank=self.kv_lora_rank,
            nope_dim=self.qk_nope_head_dim,
            rope_dim=self.qk_rope_head_dim,
            v_dim=self.v_head_dim,
            rope=self.rope,
            interleaved=self.rope_interleave,
            bias=self.attention_bias,
        )


class DeepseekV2Config(DeepseekV3Config, frozen=True, kw_only=True):
    fixed: ClassVar[Options] = {"norm_topk_prob": (False,), "scoring_func": ("softmax",)}
    default_positions: ClassVar[int] = 2048

    first_k_dense_replace: Count = 0
    moe_intermediate_size: Size = 1407
    n_routed_experts: Size = 64
    n_shared_experts: Count = 2
    num_experts_per_tok: Size = 6
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 1.0

    @property
    def routing(self) -> Routing:
        routing = Routing(self.num_experts_per_tok, False, scale=self.routed_scaling_factor)
        if self.topk_method == "greedy":
            return routing
        return replace(routing, groups=self.n_group, kept_groups=self.topk_group)


class DeepseekV32Config(DeepseekV3Config, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = ()
    default_positions: ClassVar[int] = 163_840

    index_topk: Size = 2048
    index_head_dim: Size = 128
    index_n_heads: Size = 64
    indexer_rope_interleave: bool = False

    def layer(self, index: int) -> LayerSpec:
        mla = replace(self.mla, indexer=self.indexer)
        return LayerSpec(mla, self.mlp_or_experts(index))

    @property
    def indexer(self) -> IndexerShape:
        assert self.q_lora_rank  # it is not nullable here
        return IndexerShape(
            hidden=self.hidden_size,
            q_lora_rank=self.q_lora_rank,
            heads=self.index_n_heads,
            head_dim=self.index_head_dim,
            top_k=self.index_topk,
            interleaved=self.indexer_rope_interleave,
        )


class GlmDsaConfig(DeepseekV32Config, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 202_752

    rms_norm_eps: float = 1e-5
    q_lora_rank: Size | None = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size = 1
    topk_group: Size = 1
    index_n_heads: Size = 32
    indexer_rope_interleave: bool = True
    indexer_types: tuple[Literal["full", "shared"], ...] = ()
    index_topk_pattern: str | tuple[Literal["full", "shared"], ...] = ()  # or F and S
    index_topk_freq: Size = 1
    index_skip_topk_offset: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._reuses_topk(0):
            raise ValueError("the first layer's indexer cannot be shared")

    def layer(self, index: int) -> LayerSpec:
        if self._reuses_topk(index):
            mla = replace(self.mla, reuses_topk=True)
        else:
            mla = replace(self.mla, indexer=self.indexer)
        return LayerSpec(mla, self.mlp_or_experts(index))

    def _reuses_topk(self, index: int) -> bool:
        kinds = self.indexer_types or self.index_topk_pattern
        if kinds or index >= self.num_hidden_layers:  # the MTP layer has its own indexer
            return index < len(kinds) and kinds[index] in ("shared", "S")
        return max(index - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq != 0

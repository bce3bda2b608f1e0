"""Qwen3-MoE: Qwen3 with a mixture of experts in most layers, or all."""

from whimbrel.layers.expert_stacks import ExpertShape
from whimbrel.layers.experts import Experts
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Size
from whimbrel.models.llama import Branch, Llama
from whimbrel.models.qwen import Qwen3Config
from whimbrel.ops.activation import SILU
from whimbrel.ops.moe import Routing


class Qwen3MoeConfig(Qwen3Config, frozen=True, kw_only=True):
    head_dim: Size | None = None
    moe_intermediate_size: Size = 768
    num_experts: Size = 128
    num_local_experts: Size | None = None  # what transformers saves `num_experts` as
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.experts.check()

    def slides_by_default(self, layer: int) -> bool:
        return True

    @property
    def experts(self) -> ExpertShape:
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.moe_intermediate_size,
            count=self.num_local_experts or self.num_experts,
            routing=Routing(self.num_experts_per_tok, self.norm_topk_prob),
            activation=SILU,
        )


class Qwen3Moe(Llama):
    Config = Qwen3MoeConfig
    has_experts = True

    @classmethod
    def load_mlp(cls, config: Qwen3MoeConfig, layer: Scope, index: int) -> Branch:
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return super().load_mlp(config, layer, index)
        return Experts(layer / "mlp", layer / "mlp.gate", config.experts)

"""gpt-oss: windows in every other layer, attention sinks, and experts with biases."""

from dataclasses import replace
from typing import ClassVar

from whimbrel.checkpoint.base import Json
from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.expert_stacks import ExpertShape
from whimbrel.layers.experts import Experts
from whimbrel.layers.rope import Positive
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Size
from whimbrel.models.llama import Branch, Llama
from whimbrel.models.mixtral import MoeConfig
from whimbrel.ops.activation import Activation

_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(MoeConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 150_000.0
    default_positions: ClassVar[int] = 131_072

    head_dim: Size | None = 64
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: Size | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    @classmethod
    def derive(cls, config: Json) -> Json:
        is_given = config.get("rope_parameters") or config.get("rope_scaling")
        return super().derive(config if is_given else config | {"rope_parameters": _USUAL_ROPE})

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def attention(self, layer: int) -> AttentionShape:
        return replace(super().attention(layer), sinks=True)

    @property
    def experts(self) -> ExpertShape:
        activation = Activation(slope=self.swiglu_alpha, limit=self.swiglu_limit, shift=1.0)
        return replace(super().experts, activation=activation, transposed=True, alternating=True)


class GptOss(Llama):
    Config = GptOssConfig
    has_experts = True

    @classmethod
    def load_mlp(cls, config: GptOssConfig, layer: Scope, index: int) -> Branch:
        return Experts(layer / "mlp", layer / "mlp.router", config.experts)

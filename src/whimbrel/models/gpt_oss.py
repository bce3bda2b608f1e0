"""gpt-oss: windows in every other layer, attention sinks, and experts with biases."""

from dataclasses import replace
from typing import ClassVar

from whimbrel.checkpoint.base import Json
from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.rope import Positive
from whimbrel.models.base import Size
from whimbrel.models.decoder import WindowedConfig
from whimbrel.ops.activation import Activation
from whimbrel.ops.moe import Routing

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(WindowedConfig, frozen=True, kw_only=True):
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
        return super().derive(config if is_given else config | {"rope_parameters": _DEFAULT_ROPE})

    def layer(self, index: int) -> LayerSpec:
        window = self.window(index, default=index % 2 == 0)
        experts = ExpertShape(
            hidden=self.hidden_size,
            inner=self.intermediate_size,
            num_experts=self.num_local_experts,
            routing=Routing(self.num_experts_per_tok, normalize=True),
            activation=Activation(slope=self.swiglu_alpha, limit=self.swiglu_limit, shift=1.0),
            transposed=True,
            alternating=True,
            router_names=("router",),
        )
        return LayerSpec(replace(self.attention, window=window, sinks=True), experts)

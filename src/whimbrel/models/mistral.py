"""Mistral is Llama with an optional sliding window. Mixtral has experts in place of its MLPs.

Ministral 3 scales its queries with their position, as Llama 4 does.
"""

from dataclasses import replace
from typing import ClassVar

from whimbrel.checkpoint.base import Json
from whimbrel.layers.attention import Temperature
from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.models.base import Size
from whimbrel.models.decoder import WindowedConfig
from whimbrel.ops.moe import Routing

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class MistralConfig(WindowedConfig, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 131_072

    def layer(self, index: int) -> LayerSpec:
        window = self.window(index, default=True)
        return LayerSpec(replace(self.attention, window=window), self.mlp)


class Ministral3Config(WindowedConfig, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 262_144

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None
    llama_4_scaling_beta: float = 0.0

    @classmethod
    def derive(cls, config: Json) -> Json:
        """Read RoPE's settings, and take from them the one that scales queries."""
        group = config.get("rope_scaling") or config.get("rope_parameters") or _MINISTRAL3_ROPE
        if not isinstance(group, dict) or "llama_4_scaling_beta" not in group:
            return super().derive(config)
        beta = (group := dict(group)).pop("llama_4_scaling_beta") or 0.0
        rest = config | {"rope_parameters": group, "rope_scaling": None}
        return super().derive(rest) | {"llama_4_scaling_beta": beta}

    def layer(self, index: int) -> LayerSpec:
        step, window = self.rope.original_max_position_embeddings, self.window(index, default=True)
        temperature = Temperature(self.llama_4_scaling_beta, step, shift=0)
        return LayerSpec(replace(self.attention, window=window, temperature=temperature), self.mlp)


class MixtralConfig(WindowedConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 1_000_000.0
    default_positions: ClassVar[int] = 131_072

    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def layer(self, index: int) -> LayerSpec:
        experts = ExpertShape(
            hidden=self.hidden_size,
            inner=self.intermediate_size,
            num_experts=self.num_local_experts,
            routing=Routing(self.num_experts_per_tok, normalize=True),
            names=("block_sparse_moe", "mlp"),
        )
        return LayerSpec(replace(self.attention, window=self.window(index, default=True)), experts)

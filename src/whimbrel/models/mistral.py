"""Mistral is Llama with an optional sliding window. Mixtral has experts in place of its MLPs."""

from dataclasses import replace
from typing import ClassVar

from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.models.base import Size
from whimbrel.models.decoder import WindowedConfig
from whimbrel.ops.moe import Routing


class MistralConfig(WindowedConfig, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 131_072

    def layer(self, index: int) -> LayerSpec:
        window = self.window(index, default=True)
        return LayerSpec(replace(self.attention, window=window), self.mlp)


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

"""The text models of Qwen2.5-VL and Qwen3-VL, which are Qwen2 and Qwen3 with other defaults."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.layers.blocks import Block
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Count, Size
from whimbrel.models.qwen import Qwen2Config, Qwen3Config, Qwen3MoeConfig


class Qwen25VlConfig(Qwen2Config, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 1_000_000.0

    rms_norm_eps: float = 1e-5
    max_window_layers: Count = 80


class Qwen3VlConfig(Qwen3Config, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 500_000.0
    default_positions: ClassVar[int] = 128_000


class Qwen3VlMoeConfig(Qwen3MoeConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 500_000.0
    default_positions: ClassVar[int] = 128_000

    moe_intermediate_size: Size = 1408
    num_experts: Size = 60
    num_experts_per_tok: Size = 4
    norm_topk_prob: Literal[True] = True

    def build_block(self, layer: Scope, index: int, earlier: Sequence[Block] = ()) -> Block:
        """Also read stacks of experts as `[experts, inputs, outputs]`, as they were published."""
        spec = self.layer(index)
        if isinstance(mlp := spec.mlp, ExpertShape):
            stored = layer.checkpoint.shape_of(f"{layer.name}.mlp.experts.down_proj")
            transposed = stored == (mlp.num_experts, mlp.inner, mlp.hidden)
            spec = spec._replace(mlp=replace(mlp, transposed=transposed))
        return spec.block(layer, spec, self.norm)

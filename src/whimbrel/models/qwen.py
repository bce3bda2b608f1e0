"""Qwen2 is Llama with biased q, k and v. Qwen3 and Qwen3-MoE norm each q and k head instead.

MiMo is Qwen2, with an MTP layer that is not read.
"""

from dataclasses import replace
from typing import ClassVar

import msgspec

from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.models.base import Count, Size
from whimbrel.models.decoder import WindowedConfig
from whimbrel.ops.moe import Routing


class DualChunks(msgspec.Struct, frozen=True):
    """The settings of dual chunk attention, which is plain attention up to both of these sizes."""

    chunk_size: Size
    original_max_position_embeddings: Size | None = None


class QwenConfig(WindowedConfig, frozen=True, kw_only=True):
    """The window keys that all Qwen models share."""

    default_positions: ClassVar[int] = 32_768

    use_sliding_window: bool = False
    max_window_layers: Count = 28  # despite its name, the leading layers that have no window
    dual_chunk_attention_config: DualChunks | None = None

    @property
    def context(self) -> int:
        """The context length, up to where dual chunk attention would begin: that is not built."""
        chunks = self.dual_chunk_attention_config
        sizes = msgspec.structs.astuple(chunks) if chunks else ()
        return min([self.rope.context, *filter(None, sizes)])

    def slides(self, index: int, *, default: bool) -> bool:
        return self.use_sliding_window and super().slides(index, default=default)


class Qwen2Config(QwenConfig, frozen=True, kw_only=True):
    def layer(self, index: int) -> LayerSpec:
        window = self.window(index, default=index >= self.max_window_layers)
        attention = replace(self.attention, window=window, qkv_bias=True, output_bias=False)
        return LayerSpec(attention, self.mlp)


class Qwen3Config(QwenConfig, frozen=True, kw_only=True):
    head_dim: Size | None = 128

    def layer(self, index: int) -> LayerSpec:
        window = self.window(index, default=index >= self.max_window_layers)
        return LayerSpec(replace(self.attention, window=window, head_norm=self.norm), self.mlp)


class Qwen3MoeConfig(QwenConfig, frozen=True, kw_only=True):
    moe_intermediate_size: Size = 768
    num_experts: Size = 128
    num_local_experts: Size | None = None  # what transformers saves `num_experts` as
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def layer(self, index: int) -> LayerSpec:
        window = self.window(index, default=True)
        attention = replace(self.attention, window=window, head_norm=self.norm)
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return LayerSpec(attention, self.mlp)
        experts = ExpertShape(
            hidden=self.hidden_size,
            inner=self.moe_intermediate_size,
            num_experts=self.num_local_experts or self.num_experts,
            routing=Routing(self.num_experts_per_tok, self.norm_topk_prob),
        )
        return LayerSpec(attention, experts)

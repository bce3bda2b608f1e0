"""Llama: pre-norm blocks of grouped-query attention and a gated MLP."""

from whimbrel.layers.blocks import LayerSpec
from whimbrel.models.decoder import DecoderConfig


class LlamaConfig(DecoderConfig, frozen=True, kw_only=True):
    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention, self.mlp)

"""Cohere's Command models: attention and the MLP run side by side, on one LayerNorm."""

from dataclasses import replace
from typing import ClassVar

from whimbrel.layers.blocks import Block, LayerSpec
from whimbrel.layers.rope import Positive
from whimbrel.layers.scope import NormKind
from whimbrel.models.base import Size
from whimbrel.models.decoder import Scales, WindowedConfig
from whimbrel.models.options import Options
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class ParallelBlock(Block):
    """A block whose MLP reads the same normed input as its mixer."""

    def _after_mixer(self, x: Tensor, mixed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        self._ops.tensor.add(mixed, residual)
        return self._mlp(x, batch)


class CohereConfig(WindowedConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Options] = {
        "order_of_interleaved_layers": ("local_attn_first",),
        "position_embedding_type": ("rope_gptj",),
        "use_parallel_block": (True,),
    }
    default_theta: ClassVar[float] = 500_000.0
    default_positions: ClassVar[int] = 8192

    layer_norm_eps: Positive = 1e-5
    logit_scale: Positive = 0.0625
    tie_word_embeddings: bool = True
    use_qk_norm: bool = False

    @property
    def scales(self) -> Scales:
        return Scales(logits=self.logit_scale)

    @property
    def norm(self) -> NormKind:
        return NormKind(self.layer_norm_eps, centered=True)

    def layer(self, index: int) -> LayerSpec:
        window = self.window(index, default=False)
        attention = replace(self.attention, window=window, interleaved=True)
        if self.use_qk_norm:
            attention = replace(attention, head_norm=self.norm, norm_per_head=True)
        return LayerSpec(attention, self.mlp, ParallelBlock)


class Cohere2Config(CohereConfig, frozen=True, kw_only=True):
    """Cohere 2 repeats three windowed layers and a full one without RoPE."""

    default_theta: ClassVar[float] = 10_000.0

    sliding_window_pattern: Size = 4

    def layer(self, index: int) -> LayerSpec:
        window = self.window(index, default=(index + 1) % self.sliding_window_pattern != 0)
        rope = self.rope if window else None
        attention = replace(self.attention, window=window, rope=rope, interleaved=True)
        if self.use_qk_norm:
            attention = replace(attention, head_norm=self.norm, norm_per_head=True)
        return LayerSpec(attention, self.mlp, ParallelBlock)

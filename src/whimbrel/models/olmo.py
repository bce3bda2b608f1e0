"""OLMo 2 and 3: each branch is normed after it runs, not before. OLMo 3 adds windows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np

from whimbrel.checkpoint.base import Json
from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.blocks import Block, LayerSpec
from whimbrel.layers.rope import Rope, read_rope, rope_groups
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Size
from whimbrel.models.decoder import DecoderConfig
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor


class PostNormBlock(Block):
    """A block whose branches read the residual stream as it is, and have a norm on their outputs.

    Its `input_norm` never runs. Its gain bounds the stream's RMS, for the scales of an FP8 cache.
    """

    norm_names = ("post_attention_layernorm", "post_feedforward_layernorm")

    def norm_input(self, x: Tensor | None, residual: Tensor, scale: float = 1.0) -> Tensor:
        if x is not None:
            self._ops.tensor.add(x, residual)
        return residual

    def _after_mixer(self, x: Tensor, mixed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        ops, (after_mixer, after_mlp) = self._ops, self._norms
        ops.tensor.add(ops.norm.rms_norm(mixed, after_mixer), residual)
        return ops.norm.rms_norm(self._mlp(residual, batch), after_mlp)

    def largest_rms(self) -> float:
        """Bound the RMS of the residual stream after this block."""
        gains = (self._ops.read(norm.weight)() for norm in (self._input_norm, *self._norms))
        return sum(float(np.abs(gain).max()) for gain in gains)


class Olmo2Config(DecoderConfig, frozen=True, kw_only=True):
    rms_norm_eps: float = 1e-5

    @property
    def attention(self) -> AttentionShape:
        return replace(super().attention, head_norm=self.norm, norm_spans_heads=True)

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention, self.mlp, PostNormBlock)

    def build_block(self, layer: Scope, index: int, earlier: Sequence[Block] = ()) -> Block:
        largest = self._largest_input(layer, earlier) if layer.kv_cache_dtype == "fp8" else 1.0
        bound = Norm(layer.ops.upload(np.full(self.hidden_size, largest, np.float32)), 0.0)
        return PostNormBlock(layer, self.layer(index), self.norm, input_norm=bound)

    def _largest_input(self, layer: Scope, earlier: Sequence[Block]) -> float:
        """Bound the RMS of the residual stream after the blocks `earlier`."""
        if earlier:
            assert isinstance(earlier[-1], PostNormBlock)
            return earlier[-1].largest_rms()
        table = replace(layer, name="").find("model.embed_tokens", "lm_head")
        rows = table.matrix(self.vocab_size, self.hidden_size).dequantize()
        return math.sqrt(np.einsum("ij,ij->i", rows, rows).max() / self.hidden_size)


class Olmo3Config(Olmo2Config, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = ("sliding_window",)

    sliding_window: Size | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    window_rope: Rope

    def __post_init__(self) -> None:
        self.check_per_layer(layer_types=self.layer_types)
        super().__post_init__()

    @classmethod
    def derive(cls, config: Json) -> Json:
        """Read the two RoPEs. Settings that name no type of layer scale only the full layers'."""
        full = config.get("rope_parameters")
        if isinstance(full, dict) and not full.keys() & {"full_attention", "sliding_attention"}:
            window = {"rope_theta": full.get("rope_theta")}
        else:
            full, window = rope_groups(config)
        unscaled = {"rope_parameters": window, "rope_scaling": None}
        return {
            "rope": read_rope(config | {"rope_parameters": full}, 500_000.0, 2048),
            "window_rope": read_rope(config | unscaled, 500_000.0, 2048),
        }

    def layer(self, index: int) -> LayerSpec:
        types, attention = self.layer_types, self.attention
        if types[index] == "sliding_attention" if types else (index + 1) % 4:
            attention = replace(attention, window=self.sliding_window, rope=self.window_rope)
        return LayerSpec(attention, self.mlp, PostNormBlock)

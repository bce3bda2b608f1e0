"""SmolLM3: Llama without RoPE in every fourth layer. Those layers may have a sliding window."""

from dataclasses import replace
from typing import ClassVar

from whimbrel.layers.blocks import LayerSpec
from whimbrel.models.base import Size
from whimbrel.models.decoder import WindowedConfig


class SmolLM3Config(WindowedConfig, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 2_000_000.0
    default_positions: ClassVar[int] = 32_768

    num_key_value_heads: Size | None = 4
    tie_word_embeddings: bool = True
    no_rope_layers: tuple[int, ...] | None = None  # despite its name, 1 for a layer with RoPE
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None

    def __post_init__(self) -> None:
        self.check_per_layer(no_rope_layers=self.no_rope_layers)
        super().__post_init__()

    def layer(self, index: int) -> LayerSpec:
        every = self.no_rope_layer_interval
        has_rope = self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % every
        window = self.window(index, default=self.use_sliding_window and not has_rope)
        attention = replace(self.attention, window=window, rope=self.rope if has_rope else None)
        return LayerSpec(attention, self.mlp)

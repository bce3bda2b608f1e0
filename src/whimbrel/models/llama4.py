"""Llama 4: chunked attention mixed with full layers without RoPE, and one expert per token."""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.layers.attention import Temperature
from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.linear import MlpShape
from whimbrel.layers.scope import NormKind
from whimbrel.models.base import Size
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.options import Options
from whimbrel.ops.moe import Routing


class Llama4Config(DecoderConfig, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = ("attention_chunk_size",)
    fixed: ClassVar[Options] = {"norm_topk_prob": (False,), "scoring_func": ("sigmoid",)}
    default_theta: ClassVar[float] = 500_000.0
    default_positions: ClassVar[int] = 131_072

    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-5
    intermediate_size_mlp: Size = 16_384
    num_local_experts: Size = 16
    num_experts_per_tok: Size = 1
    moe_layers: frozenset[int] | None = None
    interleave_moe_layer_step: Size = 1
    use_qk_norm: bool = True
    no_rope_layers: tuple[int, ...] = ()  # despite its name, 1 for a layer with RoPE
    no_rope_layer_interval: Size = 4
    layer_types: tuple[Literal["full_attention", "chunked_attention"], ...] = ()
    attention_chunk_size: Size | None = 8192
    attn_temperature_tuning: bool | int = True
    floor_scale: Size = 8192
    attn_scale: float = 0.1

    def __post_init__(self) -> None:
        self.check_per_layer(  # an empty list counts as absent
            no_rope_layers=self.no_rope_layers or None, layer_types=self.layer_types or None
        )
        super().__post_init__()

    def layer(self, index: int) -> LayerSpec:
        every = self.no_rope_layer_interval
        has_rope = self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % every
        chunked = self.layer_types[index] == "chunked_attention" if self.layer_types else has_rope
        attention = replace(self.attention, chunk=self.attention_chunk_size if chunked else None)
        if has_rope:
            # The published model norms after RoPE, which is the same: a rotation keeps lengths.
            norm = NormKind(self.rms_norm_eps, learned=False) if self.use_qk_norm else None
            attention = replace(attention, interleaved=True, head_norm=norm)
        else:
            tuned = self.attn_temperature_tuning
            temperature = Temperature(self.attn_scale, self.floor_scale) if tuned else None
            attention = replace(attention, rope=None, temperature=temperature)
        return LayerSpec(attention, self._feed_forward(index))

    def _feed_forward(self, index: int) -> MlpShape | ExpertShape:
        if self.moe_layers is None:
            is_sparse = (index + 1) % self.interleave_moe_layer_step == 0
        else:
            is_sparse = index in self.moe_layers
        if not is_sparse:
            inner = self.intermediate_size_mlp
            return MlpShape(hidden=self.hidden_size, inner=inner, name="feed_forward")
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.intermediate_size,
            num_experts=self.num_local_experts,
            routing=Routing(self.num_experts_per_tok, normalize=False, scoring="sigmoid"),
            weighs_inputs=True,
            shared_inner=self.intermediate_size,
            transposed=True,
            names=("feed_forward",),
            router_names=("router",),
            shared_name="feed_forward.shared_expert",
        )

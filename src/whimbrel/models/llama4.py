"""Llama 4: layers that see only their own chunk, full ones without RoPE, and one expert a token."""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.layers.attention import AttentionShape, Temperature
from whimbrel.layers.expert_stacks import ExpertShape
from whimbrel.layers.experts import Experts
from whimbrel.layers.linear import GatedMlp
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.models.base import Size
from whimbrel.models.llama import Branch, Llama, LlamaConfig
from whimbrel.ops.activation import SILU
from whimbrel.ops.attention import Variant
from whimbrel.ops.moe import Routing


class Llama4Config(LlamaConfig, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = ("attention_chunk_size",)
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
        for name in ("no_rope_layers", "layer_types"):
            if 0 < len(getattr(self, name)) < self.num_hidden_layers:
                raise ValueError(f"{name} does not name every layer")
        super().__post_init__()
        self.experts.check()

    def attention(self, layer: int) -> AttentionShape:
        every = self.no_rope_layer_interval
        turns = self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % every
        chunked = self.layer_types[layer] == "chunked_attention" if self.layer_types else turns
        variant = Variant(chunk=self.attention_chunk_size if chunked else None)
        shape = replace(super().attention(layer), variant=variant)
        if not turns:
            heat = Temperature(self.attn_scale, self.floor_scale)
            return replace(
                shape, rope=None, temperature=heat if self.attn_temperature_tuning else None
            )
        # This norm follows RoPE in the paper, but a rotation changes no length.
        norm = NormKind(self.rms_norm_eps, learned=False) if self.use_qk_norm else None
        return replace(shape, interleaved=True, head_norm=norm)

    @property
    def experts(self) -> ExpertShape:
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.intermediate_size,
            count=self.num_local_experts,
            routing=Routing(self.num_experts_per_tok, normalize=False, scoring="sigmoid"),
            activation=SILU,
            transposed=True,
            weighs_inputs=True,
        )

    def has_experts(self, layer: int) -> bool:
        if self.moe_layers is None:
            return (layer + 1) % self.interleave_moe_layer_step == 0
        return layer in self.moe_layers


class Llama4(Llama):
    Config = Llama4Config
    has_experts = True

    @classmethod
    def load_mlp(cls, config: Llama4Config, layer: Scope, index: int) -> Branch:
        block, hidden = layer / "feed_forward", config.hidden_size
        if not config.has_experts(index):
            return GatedMlp(block, hidden, config.intermediate_size_mlp, SILU)
        shared = block / "shared_expert", config.intermediate_size
        return Experts(block, block / "router", config.experts, shared)

"""MiMo-V2-Flash: windows with sinks beside full layers, narrow values, and DeepSeek-V3's routing.

Xiaomi's files and transformers' describe the layers under different keys. Both are read.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.checkpoint.base import Json
from whimbrel.layers.blocks import Block, LayerSpec, PreNormBlock
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.rope import Positive, Rope, read_rope, rope_groups
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.models.base import Size
from whimbrel.models.decoder import WindowedConfig
from whimbrel.models.options import Options
from whimbrel.ops.batch import Batch
from whimbrel.ops.moe import Routing
from whimbrel.ops.tensor import Tensor


class ScaledMixerBlock(PreNormBlock):
    """A pre-norm block that multiplies its mixer's output by `factor`, as it is added."""

    def __init__(self, layer: Scope, spec: LayerSpec, norm: NormKind, factor: float) -> None:
        super().__init__(layer, spec, norm)
        self._factor = factor

    def _after_mixer(self, x: Tensor, mixed: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        x = self._ops.norm.add_rms_norm(mixed, residual, self._norms[0], self._factor)
        return self._mlp(x, batch)


class MimoV2FlashConfig(WindowedConfig, frozen=True, kw_only=True):
    nullable: ClassVar[tuple[str, ...]] = ("attention_value_scale",)
    fixed: ClassVar[Options] = {
        "n_shared_experts": (0,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 192
    v_head_dim: Size = 128
    rms_norm_eps: float = 1e-5
    layernorm_epsilon: Positive | None = None
    attention_value_scale: Positive | None = 0.707
    add_full_attention_sink_bias: bool = False

    hybrid_layer_pattern: tuple[Literal[0, 1], ...] | None = None  # 1 for a windowed layer
    sliding_window: Size | None = 129
    sliding_window_size: Size | None = None  # does not count the query's own token
    attention_chunk_size: Size | None = None  # repeats the window; no layer is chunked
    swa_num_attention_heads: Size | None = None
    swa_num_key_value_heads: Size | None = None
    swa_head_dim: Size | None = None
    swa_v_head_dim: Size | None = None
    add_swa_attention_sink_bias: bool = True
    window_rope: Rope

    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    moe_layer_freq: tuple[Literal[0, 1], ...] | None = None  # 1 for a layer with experts
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: Size = 1
    topk_group: Size = 1

    def __post_init__(self) -> None:
        self.check_per_layer(
            hybrid_layer_pattern=self.hybrid_layer_pattern,
            mlp_layer_types=self.mlp_layer_types,
            moe_layer_freq=self.moe_layer_freq,
        )
        super().__post_init__()

    @classmethod
    def derive(cls, config: Json) -> Json:
        full, window = rope_groups(config)
        windowed = {"rope_parameters": window, "rope_theta": config.get("swa_rope_theta")}
        return {
            "rope": read_rope(config | {"rope_parameters": full}, 5_000_000.0, 131_072, 0.334),
            "window_rope": read_rope(config | windowed, 10_000.0, 131_072, 0.334),
        }

    @staticmethod
    def tensor_name(stored: str) -> str:
        return stored.replace(".attention_sink_bias", ".sinks")

    @property
    def norm(self) -> NormKind:
        return NormKind(self.layernorm_epsilon or self.rms_norm_eps)

    def layer(self, index: int) -> LayerSpec:
        attention = replace(
            self.attention,
            value_dim=self.v_head_dim,
            value_scale=self.attention_value_scale or 1.0,
            output_bias=False,
            sinks=self.add_full_attention_sink_bias,
        )
        pattern = self.hybrid_layer_pattern
        if self.slides(index, default=bool(pattern[index] if pattern else index and index % 6 < 5)):
            head_dim, size = self.swa_head_dim or attention.head_dim, self.sliding_window_size
            attention = replace(
                attention,
                heads=self.swa_num_attention_heads or attention.heads,
                kv_heads=self.swa_num_key_value_heads or 2 * attention.kv_heads,
                head_dim=head_dim,
                value_dim=self.swa_v_head_dim or self.v_head_dim,
                scale=head_dim**-0.5,
                rope=self.window_rope,
                window=size + 1 if size else self.sliding_window,
                sinks=self.add_swa_attention_sink_bias,
            )
        return LayerSpec(attention, self._experts if self._is_sparse(index) else self.mlp)

    def build_block(self, layer: Scope, index: int, earlier: Sequence[Block] = ()) -> Block:
        factor = self.attention_value_scale or 1.0
        return ScaledMixerBlock(layer, self.layer(index), self.norm, factor)

    def _is_sparse(self, index: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[index] == "sparse"
        return bool(self.moe_layer_freq[index] if self.moe_layer_freq else index)

    @property
    def _experts(self) -> ExpertShape:
        rule = self.routed_scaling_factor, self.n_group, self.topk_group
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.moe_intermediate_size,
            num_experts=self.n_routed_experts,
            routing=Routing(self.num_experts_per_tok, self.norm_topk_prob, "sigmoid", *rule),
            correction_bias=True,
        )

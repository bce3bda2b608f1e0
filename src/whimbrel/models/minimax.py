"""MiniMax-M2: Mixtral with DeepSeek-V3's routing, partial RoPE, and QK norms over all heads."""

from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.checkpoint.base import Json
from whimbrel.layers.blocks import LayerSpec
from whimbrel.layers.experts import ExpertShape
from whimbrel.models.base import Size
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.options import Options
from whimbrel.ops.moe import Routing


class MiniMaxM2Config(DecoderConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Options] = {
        "qk_norm_type": ("per_layer",),
        "scoring_func": ("sigmoid",),
        "shared_intermediate_size": (0,),
        "sliding_window": (),
        "use_qk_norm": (True,),
        "use_routing_bias": (True,),
    }
    default_theta: ClassVar[float] = 5_000_000.0
    default_positions: ClassVar[int] = 196_608
    default_rotary_factor: ClassVar[float | None] = 1.0

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rotary_dim: Size | None = None
    attn_type_list: tuple[Literal[1], ...] = ()  # 0 would be lightning attention
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotary_dim not in (None, self.attention.rotary_dim):
            raise ValueError("rotary_dim and partial_rotary_factor contradict each other")

    @classmethod
    def derive(cls, config: Json) -> Json:
        match config.get("rotary_dim"), config.get("head_dim") or 128:
            case int(rotary_dim), int(head_dim):
                config = {"partial_rotary_factor": rotary_dim / head_dim} | config
        return super().derive(config)

    @staticmethod
    def tensor_name(stored: str) -> str:
        return stored.replace(".e_score_correction_bias", ".gate.e_score_correction_bias")

    def layer(self, index: int) -> LayerSpec:
        experts = ExpertShape(
            hidden=self.hidden_size,
            inner=self.intermediate_size,
            num_experts=self.num_local_experts,
            routing=Routing(self.num_experts_per_tok, normalize=True, scoring="sigmoid"),
            correction_bias=True,
            names=("block_sparse_moe", "mlp"),
        )
        attention = replace(self.attention, head_norm=self.norm, norm_spans_heads=True)
        return LayerSpec(attention, experts)

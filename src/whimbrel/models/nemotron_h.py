"""Nemotron-H and Nemotron 3: a layer is only Mamba-2, attention without RoPE, an MLP or experts."""

import math
import re
from dataclasses import replace
from typing import ClassVar, Literal

from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.blocks import LayerSpec, OneBranchBlock
from whimbrel.layers.experts import ExpertShape
from whimbrel.layers.mamba import MambaShape
from whimbrel.models.base import Count, Size, Taps
from whimbrel.models.decoder import DecoderConfig
from whimbrel.models.options import Options
from whimbrel.ops.activation import RELU2
from whimbrel.ops.moe import Routing

LayerType = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]

_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_TENSORS = {
    r"^backbone\.": "model.",
    r"^model\.embeddings\.": "model.embed_tokens.",
    r"^model\.norm_f\.": "model.norm.",
    r"^(model\.layers\.\d+)\.norm\.": r"\1.input_layernorm.",
}


class NemotronHConfig(DecoderConfig, frozen=True, kw_only=True):
    default_positions: ClassVar[int] = 4096
    fixed: ClassVar[Options] = {
        "mamba_hidden_act": ("silu",),
        "mlp_hidden_act": ("relu2",),
        "n_shared_experts": (1,),
        "sliding_window": (),
    }
    aliases: ClassVar[dict[str, str]] = {
        "attention_head_dim": "head_dim",
        "layer_norm_epsilon": "rms_norm_eps",
        "layer_types": "layers_block_type",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_n_groups": "n_groups",
    }

    layers_block_type: tuple[LayerType, ...]
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-5
    # Mamba-2
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    n_groups: Size = 8
    ssm_state_size: Size = 128
    conv_kernel: Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: tuple[float, float] = (0.0, math.inf)
    # Experts
    n_routed_experts: Size = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Size | None = None
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    @classmethod
    def derive(cls, config: Json) -> Json:
        if not isinstance(kinds := config.get("layers_block_type"), list):
            pattern = config.get("hybrid_override_pattern")
            if not isinstance(pattern, str) or not set(pattern) <= set(_LETTERS):
                raise CheckpointError(
                    "config.json needs layers_block_type, "
                    f"or a hybrid_override_pattern of the characters {''.join(_LETTERS)}"
                )
            kinds = [_LETTERS[letter] for letter in pattern]
        return super().derive(config) | {
            "layers_block_type": kinds,
            "num_hidden_layers": len(kinds),
        }

    @staticmethod
    def tensor_name(stored: str) -> str:
        for pattern, replacement in _TENSORS.items():
            stored = re.sub(pattern, replacement, stored)
        return stored

    @property
    def mamba(self) -> MambaShape:
        return MambaShape(
            hidden=self.hidden_size,
            heads=self.mamba_num_heads,
            head_dim=self.mamba_head_dim,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            taps=self.conv_kernel,
            eps=self.rms_norm_eps,
            conv_bias=self.use_conv_bias,
            bias=self.use_bias,
            time_step_limit=self.time_step_limit,
            name="mixer",
        )

    @property
    def experts(self) -> ExpertShape:
        return ExpertShape(
            hidden=self.hidden_size,
            inner=self.moe_intermediate_size,
            num_experts=self.n_routed_experts,
            routing=Routing(
                top_k=self.num_experts_per_tok,
                normalize=self.norm_topk_prob,
                scoring="sigmoid",
                scale=self.routed_scaling_factor,
                groups=self.n_group,
                kept_groups=self.topk_group,
            ),
            activation=RELU2,
            correction_bias=True,
            latent=self.moe_latent_size,
            shared_inner=self.moe_shared_expert_intermediate_size,
            names=("mixer",),
            shared_name="mixer.shared_experts",
        )

    def layer(self, index: int) -> LayerSpec:
        match self.layers_block_type[index]:
            case "mamba" | "linear_attention":
                return LayerSpec(self.mamba, None, OneBranchBlock)
            case "attention" | "full_attention":
                attention = replace(self.attention, rope=None, name="mixer")
                return LayerSpec(attention, None, OneBranchBlock)
            case "mlp":
                mlp = replace(self.mlp, activation=RELU2, name="mixer")
                return LayerSpec(None, mlp, OneBranchBlock)
            case "moe":
                return LayerSpec(None, self.experts, OneBranchBlock)

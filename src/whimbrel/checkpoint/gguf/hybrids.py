"""The GGUF keys of families with recurrent layers, and the order of Qwen3.5's heads."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.gguf.families import routing
from whimbrel.checkpoint.gguf.keys import Count, Keys
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Lattice, TwoLevel, Weight, take_rows

_SIGMOID = 2  # as `expert_gating_func`
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def qwen35(keys: Keys, common: Json) -> Json:
    """Read Qwen3.5 or Qwen3-Next. All but the first files of the latter have Qwen3.5's layout."""
    heads = keys.get("ssm.time_step_rank")
    keys.ignore("full_attention_interval", "attention.recurrent_layers")
    return {
        **keys.rotary_share(common["head_dim"]),
        "model_type": "qwen3_next" if keys.any_has("ssm_in.weight") else common["model_type"],
        "mtp_num_hidden_layers": keys.mtp_layers,
        "layer_types": _recurrent_layers(keys),
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel"),
        "linear_key_head_dim": keys.get("ssm.state_size"),
        "linear_value_head_dim": keys.get("ssm.inner_size") // heads,
        "linear_num_key_heads": keys.get("ssm.group_count"),
        "linear_num_value_heads": heads,
        "num_experts": common.get("num_local_experts"),
        "shared_expert_intermediate_size": common.get("shared_intermediate_size"),
    }


def lfm2(keys: Keys, common: Json) -> Json:
    """Read LFM2, whose convolution layers are those without KV heads."""
    kv_heads = keys.per_layer("attention.head_count_kv")
    config = {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "conv_L_cache": keys.get("shortconv.l_cache"),
        "conv_bias": keys.any_has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }
    if keys.architecture == "lfm2":
        return config
    keys.require("expert_gating_func", _SIGMOID)
    return config | {
        "num_dense_layers": keys.get("leading_dense_block_count", Count, 0),
        "num_experts": common.get("num_local_experts"),
        "use_expert_bias": keys.any_has("exp_probs_b.bias"),
    }


def granite(keys: Keys, common: Json) -> Json:
    """Read any Granite. One of the fourth generation without Mamba keeps the older names."""
    config = {"attention_multiplier": max(common["head_dim"], 1) ** -0.5}
    config |= keys.renamed(_GRANITE_SCALES, float)
    has_rope = keys.get("rope.scaling.finetuned", bool, True)  # which this family uses for that
    if has_rope and not keys.get("ssm.conv_kernel", Count, 0):
        return config
    sizes = {
        "ssm.conv_kernel": "mamba_d_conv",
        "ssm.state_size": "mamba_d_state",
        "ssm.group_count": "mamba_n_groups",
    }
    return (
        config
        | keys.renamed(sizes)
        | {
            "model_type": "granitemoehybrid",
            "layer_types": _recurrent_layers(keys),
            "position_embedding_type": "rope" if has_rope else "nope",
            "num_local_experts": common.get("num_local_experts", 0),
            "shared_intermediate_size": common.get(
                "shared_intermediate_size", common["intermediate_size"]
            ),
            "mamba_n_heads": keys.get("ssm.time_step_rank", default=1),
            "mamba_expand": keys.get("ssm.inner_size", Count, 0) // common["hidden_size"] or 1,
            "mamba_conv_bias": keys.any_has("ssm_conv1d.bias"),
        }
    )


def nemotron_h(keys: Keys, common: Json) -> Json:
    kinds = {"ssm_a": "mamba", "attn_q.weight": "attention", "ffn_gate_inp.weight": "moe"}
    heads = keys.get("ssm.time_step_rank")
    keys.ignore("rope.dimension_count")  # it has no RoPE
    config = {
        **keys.renamed({"attention.layer_norm_epsilon": "rms_norm_eps"}, float),
        "layers_block_type": [
            next((kind for tensor, kind in kinds.items() if keys.has(layer, tensor)), "mlp")
            for layer in keys.layers
        ],
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.get("ssm.inner_size") // heads,
        "n_groups": keys.get("ssm.group_count"),
        "ssm_state_size": keys.get("ssm.state_size"),
        "conv_kernel": keys.get("ssm.conv_kernel"),
        "use_conv_bias": keys.any_has("ssm_conv1d.bias"),
    }
    if keys.architecture == "nemotron_h":
        return config
    for layer in keys.layers:  # `feed_forward_length` is then that of the experts alone
        if dense := keys.header.tensors.get(f"blk.{layer}.ffn_up.weight"):
            config["intermediate_size"] = dense.shape[0]
    keys.require("expert_shared_count", 1)
    keys.require("expert_gating_func", _SIGMOID)
    shared = {"moe_shared_expert_intermediate_size": common.get("shared_intermediate_size", 0)}
    return config | routing(keys) | shared | keys.renamed({"moe_latent_size": "moe_latent_size"})


def _recurrent_layers(keys: Keys) -> list[str]:
    return ["linear_attention" if keys.has(n, "ssm_a") else "full_attention" for n in keys.layers]


@dataclass(frozen=True)
class Qwen35Layout:
    """Restores Qwen3.5's tensors, given by their GGUF names, to what safetensors would hold.

    The converter tiles DeltaNet's value heads: the first of every key head, then the second of
    every one, and so on.
    """

    config: Json

    def restore_array(self, name: str, values: Array) -> Array:
        is_tiled = name.endswith(("ssm_a", "ssm_dt.bias", "ssm_conv1d.weight"))
        return values[self._row_order(name, len(values))] if is_tiled else values

    def reorders(self, module: str) -> bool:
        """Whether a matrix is tiled, and so must be read whole."""
        modules = "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out"
        return module.endswith(modules) and len(set(self._heads)) > 1

    def restore_matrix(self, module: str, weight: Weight) -> Weight:
        """Undo the tiling of a matrix that it `reorders`. Nothing is rounded."""
        if not module.endswith("ssm_out"):
            return take_rows(weight, self._row_order(module, weight.shape[0]))
        weight = weight.as_integers() if isinstance(weight, Lattice) else weight
        parts: dict[str, Any] = {}
        for field, part in vars(weight).items():
            by_column = part.expand() if isinstance(part, TwoLevel) else part
            if isinstance(by_column, np.ndarray) and by_column.ndim == 2:
                if by_column.shape[1] % self._heads[1]:
                    raise CheckpointError(f"tensor {module}.weight has blocks that span heads")
                parts[field] = self._untile(by_column)
        return replace(weight, **parts)

    @property
    def _heads(self) -> tuple[int, int]:
        return self.config["linear_num_key_heads"], self.config["linear_num_value_heads"]

    def _row_order(self, name: str, rows: int) -> Array:
        """List the stored row of each row of a tensor. Any of q and k come first, and stay."""
        has_keys = "attn_qkv" in name or "ssm_conv1d" in name
        first = 2 * self._heads[0] * self.config["linear_key_head_dim"] * has_keys
        return np.concatenate([np.arange(first), self._untile(np.arange(first, rows)[None])[0]])

    def _untile(self, values: Array) -> Array:
        """Reorder the columns of `[rows, value heads · width]` from tiled to grouped heads."""
        key_heads, heads = self._heads
        tiled = values.reshape(len(values), heads // key_heads, key_heads, -1)
        return tiled.swapaxes(1, 2).reshape(values.shape)

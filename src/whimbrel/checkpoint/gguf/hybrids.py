"""The GGUF keys of Qwen3.5 and LFM2, and the changes that the converter makes to Qwen3.5."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
import numpy as np

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.gguf.header import Header
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import TwoLevel, Weight, take_rows

Size = Annotated[int, msgspec.Meta(gt=0, le=2**20)]
Count = Annotated[int, msgspec.Meta(ge=0)]

_SIGMOID = 2  # as `expert_gating_func`


def read_qwen35(header: Header, architecture: str, common: Json) -> Json:
    """Return the config keys that Qwen3.5 has beyond, or in place of, the `common` ones."""

    def size(key: str) -> int:
        value: int = header.get(f"{architecture}.{key}", Size)
        return value

    mtp_layers = header.get(f"{architecture}.nextn_predict_layers", Count, 0)
    layers, heads = size("block_count") - mtp_layers, size("ssm.time_step_rank")
    for key in "full_attention_interval", "attention.recurrent_layers":  # the tensors tell
        header.get(f"{architecture}.{key}", object, None)
    return {
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": mtp_layers,
        "layer_types": [
            "linear_attention" if f"blk.{index}.ssm_a" in header.tensors else "full_attention"
            for index in range(layers)
        ],
        "partial_rotary_factor": size("rope.dimension_count") / max(common["head_dim"], 1),
        "linear_conv_kernel_dim": size("ssm.conv_kernel"),
        "linear_key_head_dim": size("ssm.state_size"),
        "linear_value_head_dim": size("ssm.inner_size") // heads,
        "linear_num_key_heads": size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "num_experts": common.get("num_local_experts"),
        "shared_expert_intermediate_size": common.get("shared_intermediate_size"),
    }


def read_lfm2(header: Header, architecture: str, common: Json) -> Json:
    """Return the same for LFM2, whose convolution layers are those without KV heads."""
    kv_heads = header.get(f"{architecture}.attention.head_count_kv", list[Count])
    config = {
        "num_key_value_heads": max(kv_heads, default=0) or None,
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "conv_L_cache": header.get(f"{architecture}.shortconv.l_cache", Size),
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in header.tensors),
        "block_auto_adjust_ff_dim": False,
    }
    if architecture == "lfm2":
        return config
    if header.get(key := "lfm2moe.expert_gating_func", int) != _SIGMOID:
        raise CheckpointError(f"{header.path}: {key} other than {_SIGMOID} is not supported")
    return config | {
        "num_dense_layers": header.get("lfm2moe.leading_dense_block_count", Count, 0),
        "num_experts": common.get("num_local_experts"),
        "use_expert_bias": any(name.endswith("exp_probs_b.bias") for name in header.tensors),
    }


@dataclass(frozen=True)
class Qwen35Layout:
    """Restores Qwen3.5's tensors, given by their GGUF names, to what safetensors would hold.

    The converter adds 1 to most norms, and stores `−exp(A_log)`. It also tiles DeltaNet's value
    heads: the first of every key head, then the second of every one, and so on.
    """

    config: Json

    def restore_array(self, name: str, values: Array) -> Array:
        if name.endswith("norm.weight"):
            return values if name.endswith("ssm_norm.weight") else values - 1
        if name.endswith("ssm_a"):
            if not (values <= 0).all():
                raise CheckpointError(f"tensor {name} must hold no value above zero")
            with np.errstate(divide="ignore"):
                values = np.log(-values)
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
        parts: dict[str, Any] = {}
        for field, part in vars(weight).items():
            by_column = part.expand() if isinstance(part, TwoLevel) else part
            if isinstance(by_column, np.ndarray) and field != "bias":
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

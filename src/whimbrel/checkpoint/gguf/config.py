"""Translates GGUF metadata to the keys of config.json and generation_config.json."""

from collections import Counter
from typing import Annotated, Any

import msgspec
import numpy as np

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.gguf.header import Header
from whimbrel.checkpoint.gguf.hybrids import read_lfm2, read_qwen35
from whimbrel.checkpoint.gguf.tensors import FLOATS
from whimbrel.core.errors import CheckpointError

Size = Annotated[int, msgspec.Meta(gt=0)]

_MODEL_TYPES = {
    "granitemoe": "granitemoe",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2_moe",
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
    "smollm3": "smollm3",
}
_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_COUNTS = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_FLOATS = {"attention.layer_norm_rms_epsilon": "rms_norm_eps", "rope.freq_base": "rope_theta"}
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_ROPE_SCALING = {
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}
# Settings that we do not build, with the values at which they do nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1),  # unset, or softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "leading_dense_block_count": (0,),
    "logit_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "residual_scale": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),  # unset, or YaRN's own mix
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
}
_HARMLESS = (
    "attention.layer_norm_epsilon",  # these families have no LayerNorm
    "pooling_type",  # for embeddings
    "rope.dimension_sections",  # all sections have the same position in a text
    "rope.mrope_section",  # the same, from Ollama
    "rope.scaling.finetuned",
    "use_parallel_residual",  # llama.cpp's converter once set it for all, as in Qwen1.5's files
    "vocab_size",  # the embedding's shape tells
)
_ROTATED_WEIGHTS = "prism.hadamard."
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_config(header: Header) -> Json:
    architecture = header.get("general.architecture", str)
    if architecture == "clip":
        raise CheckpointError(
            f"{header.path} is an mmproj file, a model's encoder of images or sound, which is not "
            "supported: name the model's own file"
        )
    if architecture not in _MODEL_TYPES:
        raise CheckpointError(
            f"the GGUF architecture {architecture!r} is not supported; "
            f"Whimbrel reads {', '.join(_MODEL_TYPES)}"
        )
    if (embedding := header.tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"tensor token_embd.weight is missing from {header.path}")

    required, counts = dict(_REQUIRED), dict(_COUNTS)
    if architecture == "qwen35moe":  # which has no dense MLP
        counts["feed_forward_length"] = required.pop("feed_forward_length")
    elif architecture.startswith("lfm2"):  # which has a count for each layer
        del counts["attention.head_count_kv"]
    config: Json = {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "rope_theta": 10_000.0,
        **{name: header.get(f"{architecture}.{key}", Size) for key, name in required.items()},
        **_renamed(header, architecture, counts, int),
        **_renamed(header, architecture, _FLOATS, float),
        **_storage(header),
    }
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config["rope_scaling"] = _rope_scaling(header, architecture)
    if architecture == "llama":
        config |= _renamed(
            header, architecture, {"attention.sliding_window": "sliding_window"}, int
        )
        if "num_local_experts" in config:
            config["model_type"] = "mixtral"
        elif "sliding_window" in config:
            config["model_type"] = "mistral"
    elif architecture == "qwen3moe":
        # Only Ollama writes this key. Without it, llama.cpp always normalises.
        config["norm_topk_prob"] = header.get("qwen3moe.norm_top_k_prob", bool, True)
    elif architecture == "granitemoe":
        config["attention_multiplier"] = max(config["head_dim"], 1) ** -0.5
        config |= _renamed(header, architecture, _GRANITE_SCALES, float)
    elif architecture.startswith("qwen35"):
        config |= read_qwen35(header, architecture, config)
    elif architecture.startswith("lfm2"):
        config |= read_lfm2(header, architecture, config)
    _check_unread_keys(header, architecture, config["head_dim"])
    return config


def read_sampling(header: Header) -> Json:
    prefix = "general.sampling"
    floats = _renamed(header, prefix, _SAMPLING, float, keep_zeros=True)
    counts = _renamed(header, prefix, {"top_k": "top_k"}, int)
    return {name: round(value, 6) for name, value in floats.items()} | counts  # they were float32


def _renamed(
    header: Header, prefix: str, names: dict[str, str], kind: Any, *, keep_zeros: bool = False
) -> Json:
    """Read the keys in `names` under their new names. In GGUF, 0 usually means unset."""
    found = ((name, header.get(f"{prefix}.{key}", kind, None)) for key, name in names.items())
    return {name: value for name, value in found if value or (keep_zeros and value == 0)}


def _rope_scaling(header: Header, architecture: str) -> Json:
    scaling = _renamed(header, architecture, _ROPE_SCALING, float)
    scaling["truncate"] = header.get(f"{architecture}.rope.scaling.yarn_truncate", bool, True)
    gain = {"gain": header.get(f"{architecture}.rope.scaling.attn_factor", float, 1.0)}
    unnamed = "linear" if "factor" in scaling else "none"
    kind = header.get(f"{architecture}.rope.scaling.type", str, unnamed)
    return gain if kind == "none" else gain | scaling | {"rope_type": kind}


def _check_unread_keys(header: Header, architecture: str, head_dim: int) -> None:
    """Refuse an unread key under the architecture's name, since it may change the arithmetic."""
    neutral = _NEUTRAL | {
        "attention.scale": (0, float(np.float32(max(head_dim, 1) ** -0.5))),
        "attention.value_length": (head_dim,),
        "rope.dimension_count": (head_dim,),
    }
    for key, value in header.metadata.items():
        prefix, _, name = key.partition(".")
        matters = prefix == architecture or key.startswith(_ROTATED_WEIGHTS)
        if not matters or key in header.keys_read or name in _HARMLESS:
            continue
        if value not in neutral.get(name, ()):
            raise CheckpointError(
                f"{header.path}: {key:.100} {value!r:.40} is not supported, "
                "and answers could be wrong without it"
            )


def _storage(header: Header) -> Json:
    """Return the config keys for the weights' type: quantised, or the commonest float type."""
    sizes: Counter[Any] = Counter()
    for info in header.tensors.values():
        sizes[info.type] += info.size
    if sizes.keys() - FLOATS.keys():
        return {"quantization_config": {"quant_method": "gguf"}}
    return {"dtype": FLOATS[sizes.most_common(1)[0][0]].name}

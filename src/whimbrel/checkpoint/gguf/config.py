"""Translates GGUF metadata to the keys of config.json and generation_config.json."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.gguf import deepseek, families, hybrids
from whimbrel.checkpoint.gguf.fused import split_qkv
from whimbrel.checkpoint.gguf.header import Header
from whimbrel.checkpoint.gguf.keys import Keys
from whimbrel.checkpoint.gguf.tensors import FLOATS
from whimbrel.core.errors import CheckpointError


class Architecture(NamedTuple):
    """How llama.cpp's converter stores a family."""

    model_type: str
    read: Callable[[Keys, Json], Json] = lambda keys, common: {}  # its own keys
    pairs_neighbours: bool = False  # q and k are permuted, so that RoPE pairs neighbours
    shifts_norms: bool = False  # the 1 that the model adds to a norm's weight is stored with it


_ARCHITECTURES = {
    "cohere2": Architecture("cohere2", families.cohere),
    "command-r": Architecture("cohere", families.cohere),
    "deepseek2": Architecture("deepseek_v3", deepseek.deepseek2),
    "deepseek32": Architecture("deepseek_v32", deepseek.deepseek32),
    "deepseek4": Architecture("deepseek_v4", deepseek.deepseek4),
    "gemma2": Architecture("gemma2", families.gemma2, shifts_norms=True),
    "gemma3": Architecture("gemma3_text", families.gemma3, shifts_norms=True),
    "gemma4": Architecture("gemma4_text", families.gemma4),
    "glm-dsa": Architecture("glm_moe_dsa", deepseek.glm_dsa),
    "glm4moe": Architecture("glm4_moe", deepseek.glm4_moe),
    "gpt-oss": Architecture("gpt_oss", families.gpt_oss),
    "granite": Architecture("granite", hybrids.granite, pairs_neighbours=True),
    "granitehybrid": Architecture("granitemoehybrid", hybrids.granite, pairs_neighbours=True),
    "granitemoe": Architecture("granitemoe", hybrids.granite, pairs_neighbours=True),
    "lfm2": Architecture("lfm2", hybrids.lfm2),
    "lfm2moe": Architecture("lfm2_moe", hybrids.lfm2),
    "llama": Architecture("llama", families.llama, pairs_neighbours=True),
    "llama4": Architecture("llama4_text", families.llama4),
    "mimo2": Architecture("mimo_v2_flash", families.mimo_v2),
    "minimax-m2": Architecture("minimax_m2", families.minimax_m2),
    "mistral3": Architecture("mistral", families.mistral3, pairs_neighbours=True),
    # Its q and k are permuted too, but without RoPE their order does not matter.
    "nemotron_h": Architecture("nemotron_h", hybrids.nemotron_h),
    "nemotron_h_moe": Architecture("nemotron_h", hybrids.nemotron_h),
    "olmo2": Architecture("olmo2", families.olmo),
    "phi3": Architecture("phi3", families.phi3),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", hybrids.qwen35, shifts_norms=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", hybrids.qwen35, shifts_norms=True),
    "qwen3moe": Architecture("qwen3_moe", families.qwen3_moe),
    "qwen3next": Architecture("qwen3_5_moe_text", hybrids.qwen35, shifts_norms=True),
    "smollm3": Architecture("smollm3", families.smollm3, pairs_neighbours=True),
}
_REQUIRED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_COUNTS = {
    "attention.key_length": "head_dim",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_FLOATS = {"attention.layer_norm_rms_epsilon": "rms_norm_eps", "rope.freq_base": "rope_theta"}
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
    "residual_scale": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),  # unset, or YaRN's own mix
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
}
_HARMLESS = (
    "attention.layer_norm_epsilon",  # unless the family has LayerNorm, and reads it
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


def find_architecture(header: Header) -> Architecture:
    name = header.get("general.architecture", str)
    if name == "clip":
        raise CheckpointError(
            f"{header.path} is an mmproj file, a model's encoder of images or sound, which is not "
            "supported: name the model's own file"
        )
    if name not in _ARCHITECTURES:
        raise CheckpointError(
            f"the GGUF architecture {name!r} is not supported; "
            f"Whimbrel reads {', '.join(_ARCHITECTURES)}"
        )
    return _ARCHITECTURES[name]


def read_config(header: Header) -> Json:
    architecture, keys = find_architecture(header), Keys(header)
    if (embedding := header.tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"tensor token_embd.weight is missing from {header.path}")
    if not keys.layers:
        raise keys.unsupported("nextn_predict_layers", keys.mtp_layers)
    if keys.architecture != "phi3":  # whose model reads the fused tensor
        split_qkv(keys)
    config: Json = {
        "model_type": architecture.model_type,
        "vocab_size": embedding.shape[0],
        "num_hidden_layers": len(keys.layers),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "rope_theta": 10_000.0,
        "rope_scaling": _rope_scaling(keys),
        **{name: keys.get(key) for key, name in _REQUIRED.items()},
        **keys.renamed(_COUNTS),
        **keys.renamed(_FLOATS, float),
        **_storage(header),
    }
    # A layer without an MLP or without attention has 0 for these. So may a model of experts.
    width, heads = max(keys.per_layer("feed_forward_length", 0)), config["num_attention_heads"]
    config["intermediate_size"] = width or config.get("moe_intermediate_size")
    config["num_key_value_heads"] = max(keys.per_layer("attention.head_count_kv", 0)) or heads
    head_dim: Any = config.setdefault("head_dim", config["hidden_size"] // heads)
    config |= architecture.read(keys, config)
    _check_unread_keys(header, keys.architecture, head_dim)
    return config


def read_sampling(header: Header) -> Json:
    found = {
        name: header.get(f"general.sampling.{key}", float, None) for key, name in _SAMPLING.items()
    }
    floats = {name: round(it, 6) for name, it in found.items() if it is not None}  # were float32
    top_k = header.get("general.sampling.top_k", int, 0)
    return floats | {"top_k": top_k} if top_k else floats


def _rope_scaling(keys: Keys) -> Json:
    scaling = keys.renamed(_ROPE_SCALING, float)
    scaling["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, True)
    gain = {"gain": keys.get("rope.scaling.attn_factor", float, 1.0)}
    kind = keys.get("rope.scaling.type", str, "linear" if "factor" in scaling else "none")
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
    del sizes[GGMLQuantizationType.I32]  # DeepSeek-V4's tables of experts
    if not sizes or sizes.keys() - FLOATS.keys():
        return {"quantization_config": {"quant_method": "gguf"}}
    return {"dtype": FLOATS[sizes.most_common(1)[0][0]].name}

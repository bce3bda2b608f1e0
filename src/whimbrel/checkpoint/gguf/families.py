"""The GGUF keys of families with plain attention.

Each function returns the config keys that a family has beyond, or in place of, the `common` ones.
Where llama.cpp's converter drops a setting, it is inferred as llama.cpp infers it.
"""

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.gguf.keys import Count, Keys

_SIGMOID = 2  # as `expert_gating_func`
_WINDOW = {"attention.sliding_window": "sliding_window"}
_LOGIT_CAP = {"final_logit_softcapping": "final_logit_softcapping"}


def llama(keys: Keys, common: Json) -> Json:
    config = keys.renamed(_WINDOW)
    if "num_local_experts" in common:
        return config | {"model_type": "mixtral"}
    return config | {"model_type": "mistral"} if config else {}


def qwen3_moe(keys: Keys, common: Json) -> Json:
    # Only Ollama writes this key. Without it, llama.cpp always normalises.
    return {"norm_topk_prob": keys.get("norm_top_k_prob", bool, True)}


def smollm3(keys: Keys, common: Json) -> Json:
    if keys.get(key := "attention.rope_pattern", object, None) is None:
        return {}
    return {"no_rope_layers": keys.per_layer(key)}


def mistral3(keys: Keys, common: Json) -> Json:
    rope = dict(common["rope_scaling"])
    if mscale := keys.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": mscale}
    config = {"sliding_window": None, "rope_scaling": rope} | keys.renamed(_WINDOW)
    if beta := keys.get("attention.temperature_scale", float, 0.0):
        rope["llama_4_scaling_beta"], config["model_type"] = beta, "ministral3"
    return config


def llama4(keys: Keys, common: Json) -> Json:
    config = {
        "intermediate_size": keys.get("expert_feed_forward_length"),
        "intermediate_size_mlp": common["intermediate_size"],
        "interleave_moe_layer_step": keys.get("interleave_moe_layer_step"),
        "use_qk_norm": common.get("num_local_experts") != 128,  # only Maverick has none
    } | smollm3(keys, common)
    if keys.get("attention.sliding_window", Count, None) == 0:  # no layer is chunked
        return {"no_rope_layers": [1] * len(keys.layers), "attention_chunk_size": None} | config
    return config | keys.renamed({"attention.sliding_window": "attention_chunk_size"})


def phi3(keys: Keys, common: Json) -> Json:
    config = keys.rotary_share(common["head_dim"]) | keys.renamed(_WINDOW)
    if "rope_factors_long.weight" not in keys.header.tensors:
        return config
    amplitude = keys.renamed({"rope.scaling.attn_factor": "attention_factor"}, float)
    return config | {"rope_scaling": {"rope_type": "longrope"} | amplitude}


def olmo(keys: Keys, common: Json) -> Json:
    if not (windows := keys.windows(4))["sliding_window"]:
        return {}
    local = keys.renamed({"rope.freq_base_swa": "rope_theta"}, float)
    return windows | {"model_type": "olmo3", "rope_parameters": {"sliding_attention": local}}


def cohere(keys: Keys, common: Json) -> Json:
    config = {
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon", float),
        "logit_scale": keys.get("logit_scale", float, 0.0) or 1.0,
        "use_qk_norm": keys.any_has("attn_q_norm.weight"),
    }
    return config | keys.windows(4) if keys.architecture == "cohere2" else config


def gpt_oss(keys: Keys, common: Json) -> Json:
    rope = common["rope_scaling"] | {
        "truncate": keys.get("rope.scaling.yarn_truncate", bool, False)
    }
    inner = keys.get("expert_feed_forward_length")
    return keys.windows(2) | {"intermediate_size": inner, "rope_scaling": rope}


def minimax_m2(keys: Keys, common: Json) -> Json:
    keys.require("expert_gating_func", _SIGMOID)
    return keys.rotary_share(common["head_dim"])


def mimo_v2(keys: Keys, common: Json) -> Json:
    keys.require("expert_gating_func", _SIGMOID)
    slides = keys.per_layer("attention.sliding_window_pattern")
    kv_heads = dict(zip(slides, keys.per_layer("attention.head_count_kv"), strict=True))
    sinks = {slides[layer] for layer in keys.layers if keys.has(layer, "attn_sinks.weight")}
    return {
        **keys.rotary_share(common["head_dim"]),
        **keys.renamed({"rope.freq_base_swa": "swa_rope_theta"}, float),
        **routing(keys, normalizes=True),
        "hybrid_layer_pattern": slides,
        "sliding_window_size": keys.get("attention.sliding_window"),
        "num_key_value_heads": kv_heads.get(0),
        "swa_num_key_value_heads": kv_heads.get(1),
        "v_head_dim": keys.get("attention.value_length"),
        "attention_value_scale": keys.get("attention.value_scale", float, None),
        "add_full_attention_sink_bias": 0 in sinks,
        "add_swa_attention_sink_bias": 1 in sinks,
        "moe_layer_freq": [int(keys.has(layer, "ffn_gate_inp.weight")) for layer in keys.layers],
    }


def routing(keys: Keys, *, normalizes: bool = False) -> Json:
    """Read DeepSeek's rule for choosing experts, which several families share."""
    return {
        "n_routed_experts": keys.get("expert_count"),
        "n_group": keys.get("expert_group_count", Count, 0) or 1,
        "topk_group": keys.get("expert_group_used_count", Count, 0) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, normalizes),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0.0) or 1.0,
    }


def gemma2(keys: Keys, common: Json) -> Json:
    cap = keys.renamed({"attn_logit_softcapping": "attn_logit_softcapping"}, float)
    return keys.windows(2) | cap | _gemma(keys, common, layers_of_27b=46)


def gemma3(keys: Keys, common: Json) -> Json:
    local = keys.renamed({"rope.freq_base_swa": "rope_local_base_freq"}, float)
    return keys.windows(6) | local | _gemma(keys, common, layers_of_27b=62)


def _gemma(keys: Keys, common: Json, layers_of_27b: int) -> Json:
    """Only the 27B models scale their scores by another width than a head's."""
    is_27b = len(keys.layers) == layers_of_27b
    width = common["hidden_size"] / common["num_attention_heads"] if is_27b else common["head_dim"]
    return keys.renamed(_LOGIT_CAP, float) | {"query_pre_attn_scalar": width}


def gemma4(keys: Keys, common: Json) -> Json:
    windows, local_dim = keys.windows(6), keys.get("attention.key_length_swa")
    keys.require("attention.value_length_swa", local_dim)
    keys.require("rope.dimension_count_swa", local_dim)
    is_full = [kind == "full_attention" for kind in windows["layer_types"]]
    kv_heads, widths = map(keys.per_layer, ("attention.head_count_kv", "feed_forward_length"))
    shared = keys.get("attention.shared_kv_layers", Count, 0)
    writers = range(len(keys.layers) - shared)
    table = keys.header.tensors.get("per_layer_token_embd.weight")
    local = keys.renamed({"rope.freq_base_swa": "rope_theta"}, float)
    return {
        **windows,
        **keys.renamed(_LOGIT_CAP, float),
        # `rope_freqs` will stop the pairs that do not rotate.
        "rope_parameters": {"full_attention": common["rope_scaling"], "sliding_attention": local},
        "rope_scaling": None,
        "per_layer_config": {
            str(layer): {
                "head_dim": common["head_dim"] if is_full[layer] else local_dim,
                "num_key_value_heads": kv_heads[layer],
            }
            for layer in keys.layers
        },
        "attention_k_eq_v": not all(keys.has(layer, "attn_v.weight") for layer in writers),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", Count, 0),
        "vocab_size_per_layer_input": table.shape[0] if table else 0,
        "enable_moe_block": keys.any_has("ffn_gate_inp.weight"),
        "num_experts": common.get("num_local_experts"),
        "top_k_experts": common.get("num_experts_per_tok"),
    }

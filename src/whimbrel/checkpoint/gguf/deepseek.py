"""The GGUF keys of DeepSeek's models, and of Kimi's and GLM's, which derive from them."""

from whimbrel.checkpoint.base import Json
from whimbrel.checkpoint.gguf.families import routing
from whimbrel.checkpoint.gguf.keys import Count, Keys

_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = 1, 2, 4  # as `expert_gating_func`
# Files from before late 2025 lack their groups of experts. By hidden size and number of experts,
# these are those of DeepSeek-V2, and of V3 and R1.
_PUBLISHED_GROUPS = {(5120, 160): (8, 3), (7168, 256): (8, 4)}
_INDEXER = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}


def glm4_moe(keys: Keys, common: Json) -> Json:
    keys.require("expert_gating_func", _SIGMOID, 0)
    return {
        **_experts(keys),
        **keys.rotary_share(common["head_dim"]),
        "use_qk_norm": keys.any_has("attn_q_norm.weight"),
    }


def deepseek2(keys: Keys, common: Json) -> Json:
    """Read V2 or V3, of which only the latter has a bias for ranking its experts."""
    config = _experts(keys) | _latent_attention(keys, common)
    groups = _PUBLISHED_GROUPS.get((common["hidden_size"], config["n_routed_experts"]))
    if groups and keys.get("expert_group_count", Count, None) is None:
        config["n_group"], config["topk_group"] = groups
    if keys.architecture != "deepseek2" or keys.any_has("exp_probs_b.bias"):
        keys.require("expert_gating_func", _SIGMOID, 0)
        return config
    keys.require("expert_gating_func", _SOFTMAX, 0)
    method = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
    return config | {"model_type": "deepseek_v2", "topk_method": method}


def deepseek32(keys: Keys, common: Json) -> Json:
    return deepseek2(keys, common) | {name: keys.get(key) for name, key in _INDEXER.items()}


def glm_dsa(keys: Keys, common: Json) -> Json:
    config = deepseek32(keys, common)
    if keys.get(key := "attention.indexer.types", object, None) is not None:
        return config | {
            "indexer_types": ["full" if it else "shared" for it in keys.per_layer(key)]
        }
    if common["max_position_embeddings"] >= 2**20:  # GLM-5.2, from before the key was written
        return config | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return config


def deepseek4(keys: Keys, common: Json) -> Json:
    keys.require("expert_gating_func", _SQRT_SOFTPLUS)
    keys.require("expert_shared_count", 1)
    keys.ignore("embedding_length_out")
    limits = keys.get("swiglu_clamp_exp", list[float])
    if len({*limits, *keys.get("swiglu_clamp_shexp", list[float], [])}) != 1:
        raise keys.unsupported("swiglu_clamp_exp", limits)
    sizes = _INDEXER | {
        "qk_rope_head_dim": "rope.dimension_count",
        "q_lora_rank": "attention.q_lora_rank",
        "sliding_window": "attention.sliding_window",
        "o_groups": "attention.output_group_count",
        "o_lora_rank": "attention.output_lora_rank",
        "hc_mult": "hyper_connection.count",
        "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    }
    return {
        **routing(keys, normalizes=True),
        **{name: keys.get(key) for name, key in sizes.items()},
        "swiglu_limit": limits[0],
        "compress_ratios": keys.per_layer("attention.compress_ratios"),
        "compress_rope_theta": keys.get("attention.compress_rope_freq_base", float),
        "hc_eps": keys.get("hyper_connection.epsilon", float),
        "num_hash_layers": keys.get("hash_layer_count", Count),
    }


def _experts(keys: Keys) -> Json:
    return routing(keys) | {
        "n_shared_experts": keys.get("expert_shared_count", Count, 0),
        "first_k_dense_replace": keys.get("leading_dense_block_count", Count, 0),
        "num_nextn_predict_layers": keys.mtp_layers,
    }


def _latent_attention(keys: Keys, common: Json) -> Json:
    """Older files give a head's sizes under the plain keys, where newer ones give the latent's."""
    rope_dim, value_dim = keys.get("rope.dimension_count"), keys.get("attention.value_length")
    mscale = keys.get("rope.scaling.yarn_log_multiplier", float, 0.0) / 0.1
    return {
        "q_lora_rank": keys.get("attention.q_lora_rank", Count, 0) or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.get("attention.key_length_mla", default=common["head_dim"])
        - rope_dim,
        "v_head_dim": keys.get("attention.value_length_mla", default=value_dim),
        "rope_scaling": common["rope_scaling"] | {"mscale": mscale, "mscale_all_dim": mscale},
    }

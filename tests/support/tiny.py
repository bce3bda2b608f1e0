"""Tiny random checkpoints written by transformers, which then serves as the oracle."""

import copy
import json

import torch
import transformers

VOCAB = 203  # no multiple of any tile
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_GRANITE = {
    "num_local_experts": 6,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
EXPERT_FAMILIES = {
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 192},
    "mixtral": {"num_local_experts": 6},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}


_WINDOW = {"sliding_window": 20}
_GEMMA = _WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 9, "final_logit_softcapping": 4.0}
_TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _WINDOW | {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 4.0,
}
VARIANT_FAMILIES = {
    "cohere": {"use_qk_norm": True, "logit_scale": 0.7},
    "cohere2": _WINDOW | _TWO_KINDS | {"logit_scale": 0.7},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | _TWO_KINDS,
    # The features of every published shape at once. The last two layers share the others' caches.
    "gemma4_text": _GEMMA4 | {
        "num_hidden_layers": 4,
        "layer_types": _TWO_KINDS["layer_types"] * 2,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 256,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gpt_oss": _WINDOW | {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 16},
    "granite": {key: value for key, value in _GRANITE.items() if key != "num_local_experts"},
    "llama4_text": {
        "head_dim": 16,
        "num_local_experts": 4,
        "intermediate_size_mlp": 96,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 24,
        "floor_scale": 16,
        "attn_scale": 0.5,
    },
    "mimo_v2_flash": _WINDOW | _TWO_KINDS | {
        "head_dim": 48,
        "v_head_dim": 32,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
    "mistral": _WINDOW,
    "phi3": {
        "original_max_position_embeddings": 100,
        "partial_rotary_factor": 0.75,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5],
            "long_factor": [1.5, 3.0, 5.0, 9.0, 20.0, 40.0],
        },
    },
    "smollm3": {"no_rope_layer_interval": 2},
}  # fmt: skip
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = _EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
# With so many heads, no key's score is exactly zero, where the oracle breaks ties its own way.
_INDEXER = {"index_topk": 12, "index_head_dim": 32, "index_n_heads": 32}
DEEPSEEK_FAMILIES = {
    "deepseek_v2": _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | _INDEXER,
    "glm_moe_dsa": _LATENT | _INDEXER | {"indexer_types": ["full", "shared"]},
    "deepseek_v4": _EXPERTS | _WINDOW | _INDEXER | {
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_topk": 6,
        "swiglu_limit": 2.0,
        "layer_types": ["sliding_attention", "compressed_sparse_attention",
                        "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
    },
}  # fmt: skip
_QWEN_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
HYBRID = "qwen3_5_text"  # for tests that need any one of them
HYBRID_FAMILIES = {
    "granitemoehybrid": _GRANITE | {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "shared_intermediate_size": 128,
        "mamba_n_heads": 8,
        "mamba_d_state": 24,
        "mamba_chunk_size": 32,
    },
    "lfm2": _LFM2 | {"intermediate_size": 200, "block_multiple_of": 64},
    "lfm2_moe": _LFM2 | {
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "routed_scaling_factor": 1.5,
    },
    "nemotron_h": {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-*ME",
        "head_dim": 32,
        "mamba_num_heads": 12,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 24,
        "chunk_size": 32,
        "n_routed_experts": 6,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 128,
        "routed_scaling_factor": 1.5,
    },
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_5_moe_text": _QWEN_HYBRID | _QWEN_EXPERTS,
    "qwen3_next": _QWEN_HYBRID | _QWEN_EXPERTS,
}  # fmt: skip
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
# These call no kernel in a way that the families above do not.
DERIVED_FAMILIES = {
    "glm4_moe": _EXPERTS | {
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
    },
    "glm4_moe_lite": {key: _LATENT[key] for key in _LATENT.keys() - {"n_group", "topk_group"}},
    "minimax_m2": {
        "head_dim": 32,
        "rotary_dim": 8,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
    },
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": _YARN | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.5},
    },
    "olmo2": {},
    "olmo3": _WINDOW | _TWO_KINDS | {"rope_scaling": _YARN | {"attention_factor": 1.2}},
}  # fmt: skip
FAMILIES = (
    EXPERT_FAMILIES | VARIANT_FAMILIES | DEEPSEEK_FAMILIES | HYBRID_FAMILIES | DERIVED_FAMILIES
)


def tiny_model(model_type, seed=0, **overrides):
    """A float32 model in which every tensor matters: transformers' own start has inert norms."""
    sizes = copy.deepcopy(SIZES | FAMILIES.get(model_type, {}) | overrides)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    torch.manual_seed(seed)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}  # which has every variant
    return randomized(transformers.AutoModelForCausalLM.from_config(config, **options))


def randomized(model):
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "expert_bias")):
                buffer.normal_(0, 0.2)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.4, 0.9)
            elif name.endswith("tid2eid"):
                buffer.copy_(torch.rand(len(buffer), 8).argsort()[:, : buffer.shape[1]])
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # some heads forget in a few tokens, and some in hundreds
                parameter.uniform_(-6, 0)
            elif parameter.ndim > 1:
                parameter.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
            elif "Gemma4" in type(model).__name__ and name.endswith("q_norm.weight"):
                parameter.normal_(0.25, 0.08)  # in place of a scale on the scores
            elif ".router." in name and name.endswith("scale"):
                parameter.normal_(1 if "per_expert" in name else len(parameter) ** 0.5, 0.3)
            else:
                parameter.normal_(1 if "norm" in name else 0, 0.3)
    return model.eval()


def rounded(model, dtype):
    """With weights that `dtype` holds exactly. RoPE's frequencies stay as they are."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype)).float()
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def edit_config(folder, remove=(), **changes):
    path = folder / "config.json"
    config = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in remove
    }
    path.write_text(json.dumps(config | changes))


def oracle_logprobs(model, tokens):
    """`[len(tokens), vocab]`: row i is the distribution of token i + 1."""
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1).numpy()

"""MLA, sparse and compressed attention against transformers, on more keys than the top k."""

import re
from functools import partial

import numpy as np
import pytest
from safetensors.torch import save_file

from tests.support.engine import assert_engine_matches, open_engine, random_prompt, run
from tests.support.tiny import DEEPSEEK_FAMILIES, edit_config, oracle_logprobs, save, tiny_model
from whimbrel.core.errors import CheckpointError

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
PUBLISHED_V4 = {
    r"^model\.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "self_attn": "attn",
    r"\.mlp\.": ".ffn.",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "sinks": "attn_sink",
    r"compressor\.indexer\.(scorer\.)?(?=weights_proj|q_b)": "indexer.",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    "q_a_norm": "q_norm",
    "position_bias": "ape",
    r"experts\.gate_proj": "experts.w1",
    r"experts\.up_proj": "experts.w3",
    r"experts\.down_proj": "experts.w2",
    r"\.(q_a|q_b|kv|gate|o_a|o_b)_proj": r".w\1",
    "e_score_correction_bias": "bias",
}


def check(model, folder, device="cpu"):
    engine = open_engine(folder, device=device, dtype="float32", max_num_batched_tokens=61)
    assert_engine_matches(engine, partial(oracle_logprobs, model), (270, 9))


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("model_type", DEEPSEEK_FAMILIES)
def test_family(tmp_path, model_type, device):
    model = tiny_model(model_type)
    check(model, save(model, tmp_path), device)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        (
            "deepseek_v2",
            {
                "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
                "topk_method": "greedy",
            },
        ),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
        (
            "deepseek_v3",
            {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
        ),
        ("glm_moe_dsa", {"indexer_types": ["full", "full"]}),
    ],
)
def test_options(tmp_path, model_type, overrides):
    model = tiny_model(model_type, **overrides)
    check(model, save(model, tmp_path))


def test_v4_as_it_was_published(tmp_path):
    model = tiny_model("deepseek_v4", rope_parameters=YARN)
    tensors = {}
    for name, tensor in model.state_dict().items():
        parts = {name: tensor}
        if stack := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", name):
            names = ("w1", "w3") if stack[2] == "gate_up" else ("w2",)
            parts = {
                f"{stack[1]}.{index}.{part}.weight": rows
                for index, expert in enumerate(tensor)
                for part, rows in zip(names, expert.chunk(len(names)), strict=True)
            }
        for own, values in parts.items():
            for pattern, replacement in PUBLISHED_V4.items():
                own = re.sub(pattern, replacement, own)
            tensors[own] = values.clone()
    assert {
        "layers.1.attn.indexer.compressor.ape",
        "layers.1.ffn.gate.bias",
        "hc_head_fn",
    } < tensors.keys()
    save_file(tensors, save(model, tmp_path) / "model.safetensors")
    modern = [
        "layer_types",
        "mlp_layer_types",
        "rope_parameters",
        "partial_rotary_factor",
        "compress_rates",
    ]
    edit_config(
        tmp_path,
        modern,
        compress_ratios=[0, 4, 128, 0],
        num_hash_layers=1,
        rope_scaling=YARN,
        qk_rope_head_dim=8,
    )
    check(model, tmp_path)


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
def test_a_top_k_off_by_one_is_noticed(tmp_path, model_type):
    model = tiny_model(model_type)
    edit_config(save(model, tmp_path), index_topk=model.config.index_topk + 1)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(model, tmp_path)


@pytest.mark.parametrize("indexer", ["fp8", "mxfp4"])
@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
def test_a_quantized_indexer_changes_nothing_below_top_k_keys(tmp_path, model_type, indexer):
    save(tiny_model(model_type), tmp_path)

    def logprobs(**flags):
        engine = open_engine(tmp_path, dtype="float32", **{"device": "cpu"} | flags)
        (answer,) = run(engine, [random_prompt(100)], max_tokens=1, prompt_logprobs=0)
        return np.array([each.logprob for each in answer.prompt_logprobs])

    exact, rounded = logprobs(), logprobs(indexer_dtype=indexer)
    assert (exact == rounded)[:12].all()
    assert (exact != rounded).any()
    assert np.median(np.abs(rounded - logprobs(indexer_dtype=indexer, device="reference"))) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("deepseek_v3", {"n_group": 3}, "n_group and topk_group"),
        ("deepseek_v32", {"index_head_dim": 4}, "index_head_dim"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full"]}, "first layer"),
        ("deepseek_v4", {"layer_types": None, "compress_ratios": [0, 4, 8]}, "compress_ratios"),
    ],
)
def test_bad_configs_are_refused(tmp_path, model_type, changes, message):
    edit_config(save(tiny_model(model_type), tmp_path), **changes)
    with pytest.raises(CheckpointError, match=message):
        open_engine(tmp_path, device="cpu")

"""GLM-4.5, Kimi, MiniMax, MiMo, Ministral 3 and OLMo against transformers."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.test_variants import check, edit_tensors, fp8_cache_error
from tests.support.engine import assert_engine_matches, open_engine
from tests.support.quantized import SCHEMES, fp8, load_oracle, quantized_checkpoint
from tests.support.tiny import (
    DERIVED_FAMILIES,
    FAMILIES,
    SIZES,
    edit_config,
    oracle_logprobs,
    save,
    tiny_model,
)
from whimbrel.core.errors import CheckpointError
from whimbrel.models import read_config

YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("family", DERIVED_FAMILIES)
def test_family(tmp_path, family, device):
    model = tiny_model(family)
    check(model, save(model, tmp_path), device)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("glm4_moe", {"use_qk_norm": False, "attention_bias": False, "norm_topk_prob": False}),
        ("mimo_v2_flash", {"attention_value_scale": None, "attention_bias": True}),
        ("ministral3", {"sliding_window": 33}),
        ("olmo2", {"attention_bias": True, "tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_options(tmp_path, family, overrides):
    model = tiny_model(family, **overrides)
    check(model, save(model, tmp_path))


@pytest.mark.parametrize("scheme", ["awq", "gptq-desc-act", "compressed-mxfp4", "fp8-block"])
@pytest.mark.parametrize("family", [*DERIVED_FAMILIES, "mimo_v2_flash"])
def test_quantised(tmp_path, family, scheme):
    sizes = {"moe_intermediate_size": 64, "q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32}
    sizes = {key: size for key, size in sizes.items() if key in FAMILIES[family]}
    folder, oracle = quantized_checkpoint(tmp_path, SCHEMES[scheme], family, **sizes)
    engine = open_engine(folder, device="cpu", dtype="float32")
    assert_engine_matches(engine, partial(oracle_logprobs, oracle), lengths=(70,))


@pytest.mark.parametrize("family", ["minimax_m2", "olmo2"])
def test_an_fp8_cache_is_close(tmp_path, family):
    assert 1e-4 < fp8_cache_error(save(tiny_model(family), tmp_path)) < 0.3


@pytest.mark.parametrize("source", ["embed_tokens", "layers.0.post_feedforward_layernorm"])
def test_an_fp8_cache_has_room_for_olmos_unnormed_stream(tmp_path, source):
    """The second layer's input is huge, and so is its attention's share of the output."""
    model = tiny_model("olmo2")
    for name in source, "layers.1.post_attention_layernorm":
        model.get_parameter(f"model.{name}.weight").data *= 1000
    assert fp8_cache_error(save(model, tmp_path)) < 0.15


def test_deepseek_v4_under_another_name(tmp_path):
    model = tiny_model("deepseek_v4")
    edit_config(save(model, tmp_path), model_type="deepseek_ref")
    check(model, tmp_path)


def test_kimi_k2(tmp_path):
    rope = YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    model = tiny_model("deepseek_v3", n_group=1, topk_group=1, rope_parameters=rope)
    edit_config(save(model, tmp_path), model_type="kimi_k2")
    check(model, tmp_path)


def wrap(folder, outer_type, architecture, encoder, **text_changes):
    """Move a text model to where a multimodal checkpoint keeps it."""
    text = json.loads((folder / "config.json").read_text()) | text_changes
    config = {"model_type": outer_type, "architectures": [architecture], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    path = folder / "model.safetensors"
    tensors = {f"language_model.{name}": each.clone() for name, each in load_file(path).items()}
    save_file(tensors | {name: torch.zeros(1) for name in encoder}, path)


def test_kimi_k25_keeps_its_quantisation_settings_with_its_text_model(tmp_path):
    scheme = SCHEMES["compressed-int4-asymmetric"]
    folder, oracle = quantized_checkpoint(tmp_path, scheme, "deepseek_v3", r"\.experts\.")
    encoder = "vision_tower.patch_embed.proj.weight", "mm_projector.proj.0.weight"
    wrap(folder, "kimi_k25", "KimiK25ForConditionalGeneration", encoder, model_type="kimi_k2")
    check(oracle, folder)


def test_ministral3_inside_mistral3(tmp_path):
    model = tiny_model("ministral3")
    encoder = ["multi_modal_projector.norm.weight"]
    wrap(save(model, tmp_path), "mistral3", "Mistral3ForConditionalGeneration", encoder)
    check(model, tmp_path)


def test_mimo_is_qwen2_with_an_mtp_layer(tmp_path):
    model = tiny_model("qwen2")
    edit_config(save(model, tmp_path), model_type="mimo", num_nextn_predict_layers=1)
    edit_tensors(
        tmp_path, lambda t: t.update({"model.mtp_layers.0.input_proj.weight": torch.ones(1)})
    )
    check(model, tmp_path)


def test_minimax_with_rotary_dim_alone(tmp_path):
    model = tiny_model("minimax_m2")
    edit_config(save(model, tmp_path), ["rope_parameters", "partial_rotary_factor"], rotary_dim=8)
    check(model, tmp_path)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_olmo3_scales_only_its_full_layers(tmp_path, key):
    model = tiny_model("olmo3", num_hidden_layers=4, layer_types=None)
    flat = model.config.rope_parameters["full_attention"]
    edit_config(save(model, tmp_path), ["rope_parameters", "layer_types"], **{key: flat})
    check(model, tmp_path)


def test_mimo_v2_flash_under_xiaomis_keys(tmp_path):
    ropes = {
        f"{kind}_attention": {"rope_type": "default", "rope_theta": theta}
        | {"partial_rotary_factor": 0.5}
        for kind, theta in (("full", 900.0), ("sliding", 40.0))
    }
    kinds = {"mlp_layer_types": ["sparse", "dense"], "rope_parameters": ropes}
    model = tiny_model("mimo_v2_flash", sliding_window_size=20, rms_norm_eps=0.01, **kinds)
    published = {
        "hybrid_layer_pattern": [1, 0],
        "moe_layer_freq": [1, 0],
        "rope_theta": 900,
        "swa_rope_theta": 40,
        "partial_rotary_factor": 0.5,
        "layernorm_epsilon": 0.01,
        "sliding_window": 20,
        "attention_chunk_size": 20,
        "swa_num_key_value_heads": 4,
        "n_shared_experts": None,
        "routed_scaling_factor": None,
    }
    edit_config(save(model, tmp_path), [*kinds, "layer_types", "rms_norm_eps"], **published)
    check(model, tmp_path)


def test_mimo_v2_flash_with_fp8_tiles_that_keys_and_values_share(tmp_path):
    """Each of two shards has one head: 192 rows of keys, and 128 of values, in three tiles."""
    sizes = {"hidden_size": 128, "head_dim": 192, "v_head_dim": 128}
    save(tiny_model("mimo_v2_flash", **sizes), tmp_path)
    floats = {
        name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()
    }
    k, v = (f"model.layers.1.self_attn.{letter}_proj.weight" for letter in "kv")
    shards = map(torch.cat, zip(floats[k].chunk(2), floats[v].chunk(2), strict=True))
    parts, exact = zip(*map(fp8().convert, shards), strict=True)
    stored = dict(floats)
    for name, rows, tiles in (k, slice(192), slice(2)), (v, slice(192, None), slice(2, None)):
        floats[name] = torch.cat([each[rows] for each in exact])
        stored[name] = torch.cat([each["weight"][rows] for each in parts])
        stored[f"{name}_scale_inv"] = torch.cat([each["weight_scale_inv"][tiles] for each in parts])
    oracle = load_oracle(tmp_path, floats)
    save_file(stored, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=fp8().settings)
    check(oracle, tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("glm4_moe", {"rope_interleave": True}, "rope_interleave"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax_m2", {"partial_rotary_factor": 0.5}, "rotary_dim and partial_rotary_factor"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("mimo_v2_flash", {"v_head_dim": 64}, "v_head_dim above head_dim"),
        ("mimo_v2_flash", {"moe_layer_freq": [0]}, "moe_layer_freq does not name every layer"),
        ("olmo2", {"clip_qkv": 8.0}, "clip_qkv"),
    ],
)
def test_bad_configs_are_refused(family, changes, message):
    with pytest.raises(CheckpointError, match=message):
        read_config(SIZES | FAMILIES[family] | {"model_type": family} | changes)

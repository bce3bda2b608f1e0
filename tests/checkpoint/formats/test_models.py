"""Whole quantised models against their dequantised twins in transformers."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support import quantized
from tests.support.engine import assert_engine_matches, open_engine, random_prompt, run
from tests.support.quantized import (
    LINEARS,
    SCHEMES,
    WITH_HEAD_AND_ROUTER,
    Scheme,
    auto_round,
    awq,
    compressed,
    edit_tensors,
    fp8,
    gptq,
    nvfp4,
    quantized_checkpoint,
)
from tests.support.tiny import edit_config, oracle_logprobs, tiny_model

on_devices = pytest.mark.parametrize("device", ["reference", "cpu"])


def check(folder, oracle, device="reference"):
    engine = open_engine(folder, device=device, dtype="float32")
    assert_engine_matches(engine, partial(oracle_logprobs, oracle), lengths=(40,))


@on_devices
@pytest.mark.parametrize("name", SCHEMES)
def test_linears_experts_router_and_head(tmp_path, name, device):
    """The first layer is dense and the second has experts."""
    sizes = {"num_experts": 8, "mlp_only_layers": [0], "attention_bias": True}
    built = quantized_checkpoint(
        tmp_path, SCHEMES[name], "qwen3_moe", WITH_HEAD_AND_ROUTER, **sizes
    )
    check(*built, device)


@on_devices
@pytest.mark.parametrize("name", SCHEMES)
def test_rounded_activations_stay_close(tmp_path, name, device):
    folder, oracle = quantized_checkpoint(tmp_path, SCHEMES[name], num_hidden_layers=1)
    prompt = random_prompt(40)
    (answer,) = run(open_engine(folder, device=device), [prompt], max_tokens=1, prompt_logprobs=0)
    expected = oracle_logprobs(oracle, prompt)[np.arange(39), prompt[1:]]
    assert np.abs([scored.logprob for scored in answer.prompt_logprobs] - expected).mean() < 0.06


@on_devices
@pytest.mark.parametrize("model_type", ["qwen2", "mixtral", "granitemoeshared"])
@pytest.mark.parametrize("name", ["awq", "gptq-desc-act", "fp8-tensor"])
def test_families_with_a_float_router_and_head(tmp_path, model_type, name, device):
    overrides = {"shared_intermediate_size": 128} if model_type == "granitemoeshared" else {}
    check(*quantized_checkpoint(tmp_path, SCHEMES[name], model_type, **overrides), device)


@on_devices
def test_mxfp4_stacks_with_alternating_rows(tmp_path, device):
    check(*quantized.mxfp4_blocks_checkpoint(tmp_path), device)


def test_fp8_stacks_as_transformers_holds_them(tmp_path):
    model = tiny_model("mixtral", intermediate_size=192)
    stored = model.state_dict()
    for name in [name for name in stored if ".experts." in name]:
        parts, floats = zip(*map(fp8().convert, stored[name]), strict=True)
        stored[name].copy_(torch.stack(floats))
        stored[name] = torch.stack([part["weight"] for part in parts])
        stored[f"{name}_scale_inv"] = torch.stack([part["weight_scale_inv"] for part in parts])
    model.config.save_pretrained(tmp_path)
    save_file(stored, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=fp8().settings)
    check(tmp_path, model)


@on_devices
@pytest.mark.parametrize(
    ("scheme", "sizes"),
    [
        (awq(32), {"hidden_size": 96, "intermediate_size": 160, "head_dim": 8}),
        (awq(-1), {"hidden_size": 72, "intermediate_size": 200, "head_dim": 12}),
        (gptq(8, -1), {"hidden_size": 72, "intermediate_size": 52, "head_dim": 18}),
        (compressed(4, -1, False), {"hidden_size": 76, "intermediate_size": 50, "head_dim": 18}),
        (fp8(), {"hidden_size": 200, "intermediate_size": 264, "head_dim": 36}),
    ],
    ids=["awq-32", "awq-channel", "gptq", "compressed", "fp8"],
)
def test_widths_that_are_no_multiple_of_a_tile(tmp_path, scheme, sizes, device):
    check(*quantized_checkpoint(tmp_path, scheme, vocab_size=203, **sizes), device)


@on_devices
@pytest.mark.parametrize(
    "floats", [r"layers\.0\.", r"k_proj|0\.mlp\.up_proj", r"1\.mlp\.experts", r"\d\.down_proj"]
)
def test_modules_left_in_float(tmp_path, floats, device):
    modules = {floats: None, LINEARS: awq()}
    check(*quantized_checkpoint(tmp_path, awq(), "qwen3_moe", modules, mlp_only_layers=[0]), device)


@on_devices
@pytest.mark.parametrize("simple", [0, 3])
def test_one_expert_that_is_symmetric_and_in_order_by_chance(tmp_path, simple, device):
    scheme = gptq(desc_act=True)
    modules = {rf"experts\.{simple}\.": gptq(sym=True), LINEARS: scheme}
    check(*quantized_checkpoint(tmp_path, scheme, "mixtral", modules), device)


@on_devices
def test_tied_model_that_also_stores_a_quantised_head(tmp_path, device):
    folder, oracle = quantized_checkpoint(tmp_path, awq(), modules=WITH_HEAD_AND_ROUTER)
    edit_config(folder, tie_word_embeddings=True)
    check(folder, oracle, device)


def test_gptq_dynamic_overrides(tmp_path):
    dynamic = {r"+:.*q_proj": {"bits": 8}, r".*down.*": {"group_size": 32}, r"-:.*o_proj": {}}
    modules = {"q_proj": gptq(8), "down": gptq(4, 32), "o_proj": None, LINEARS: gptq()}
    scheme = Scheme(gptq().settings | {"dynamic": dynamic}, None)
    check(*quantized_checkpoint(tmp_path, scheme, modules=modules))


def test_auto_round_overrides(tmp_path):
    extra = {"q_proj": {"bits": 8}, ".*down.*": {"bits": 2, "group_size": 64}, "o": {"bits": 16}}
    modules = {"q_proj": auto_round(8), "down": auto_round(2, 64), "o_proj": None}
    scheme = Scheme(auto_round(4).settings | {"extra_config": extra}, None)
    check(*quantized_checkpoint(tmp_path, scheme, modules=modules | {LINEARS: auto_round(4)}))


def test_modelopt_mixed_precision_in_its_older_file(tmp_path):
    modules = {"q_proj": fp8("tensor"), "k_proj": fp8("channel"), "v_proj": None}
    modules |= {"o_proj": fp8("block"), LINEARS: nvfp4()}
    folder, oracle = quantized_checkpoint(tmp_path, nvfp4(), "mixtral", modules)
    edit_config(folder, remove=["quantization_config"])
    layers = {"q_proj": {"quant_algo": "FP8"}, "experts": {"quant_algo": "W4A16_NVFP4"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    check(folder, oracle, "cpu")


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("gpt_oss", nvfp4()), ("llama4_text", fp8("tensor"))]
)
def test_modelopt_stacks_keep_their_transposed_layout(tmp_path, model_type, scheme):
    model = tiny_model(model_type, intermediate_size=64)
    stored = model.state_dict()
    for name in [name for name in stored if ".experts." in name and name.endswith("proj")]:
        parts, floats = zip(*(scheme.convert(each.T) for each in stored[name]), strict=True)
        stored[name].copy_(torch.stack(floats).mT)
        for part in parts[0]:
            stack = torch.stack([each[part].t() for each in parts])
            stored[name if part == "weight" else f"{name}_{part}"] = stack
    model.config.save_pretrained(tmp_path)
    save_file(stored, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=nvfp4().settings)
    check(tmp_path, model)


def test_compressed_tensors_with_several_groups(tmp_path):
    modules = {
        "q_proj": compressed(8, 32),
        "k_proj": compressed(4, 32, symmetric=False),
        "v_proj": fp8("channel", "compressed-tensors"),
        "o_proj": fp8("block", "compressed-tensors"),
        "up_proj": compressed(8, -1, packed=False),
        "down_proj": quantized.nvfp4("compressed-tensors"),
        LINEARS: compressed(),
    }
    groups = {
        pattern: scheme.settings["config_groups"]["group_0"] | {"format": scheme.settings["format"]}
        for pattern, scheme in modules.items()
    }
    settings = compressed().settings | {"format": "mixed-precision", "config_groups": groups}
    sizes = {"hidden_size": 256, "num_hidden_layers": 1}
    check(*quantized_checkpoint(tmp_path, Scheme(settings, None), modules=modules, **sizes))


@pytest.mark.parametrize(
    ("scheme", "file", "settings"),
    [
        (awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        (awq(), "quantize_config.json", {"bits": 4, "group_size": 64, "zero_point": True}),
        (awq(), "quantization_config", {"quant_method": "AWQ", "w_bit": 4, "q_group_size": 64}),
        (awq(128), "quantization_config", {"quant_method": "awq", "format": "gemm", "bits": 4}),
        (gptq(), "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        (gptq(), "quantization_config", {"bits": 4, "group_size": 64, "damp_percent": 0.1}),
        (compressed(), "compression_config", compressed().settings),
    ],
)
def test_older_keys_and_files(tmp_path, scheme, file, settings):
    folder, oracle = quantized_checkpoint(tmp_path, scheme, num_hidden_layers=1)
    edit_config(folder, remove=["quantization_config"])
    if file.endswith(".json"):
        (folder / file).write_text(json.dumps(settings))
    else:
        edit_config(folder, **{file: settings})
    check(folder, oracle)


def test_old_gptq_without_g_idx_and_with_a_bias_of_zeros(tmp_path):
    folder, oracle = quantized_checkpoint(tmp_path, gptq(), num_hidden_layers=1)
    module = "model.layers.0.self_attn.q_proj"
    edit_tensors(folder, {f"{module}.g_idx": None, f"{module}.bias": lambda _: torch.zeros(128)})
    check(folder, oracle)

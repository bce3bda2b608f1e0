"""Gemma 4's published shapes, config keys and weight formats, against transformers."""

import json
from functools import partial

import pytest
import torch
import transformers

from tests.models.test_variants import check, edit_tensors
from tests.support.engine import assert_engine_matches, open_engine, random_prompt, run
from tests.support.quantized import LINEARS, SCHEMES, quantized_checkpoint
from tests.support.tiny import (
    FAMILIES,
    SIZES,
    edit_config,
    oracle_logprobs,
    randomized,
    save,
    tiny_model,
)
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.shared_kv import SharedKvAttention
from whimbrel.models import find_model

EVERYTHING = SIZES | FAMILIES["gemma4_text"]
LARGE = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
SHAPES = {
    "E2B": {"attention_k_eq_v": False, "enable_moe_block": False, "num_key_value_heads": 1},
    "E4B": {"attention_k_eq_v": False, "enable_moe_block": False, "use_double_wide_mlp": False},
    "26B-A4B": LARGE,
    "31B": LARGE | {"enable_moe_block": False, "head_dim": 256, "global_head_dim": 512},
}
ROPES = {
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 50.0,
        "partial_rotary_factor": 0.4,
        "factor": 2.0,
    },
    "sliding_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 3.0},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_published_shape_with_either_spelling_of_its_head_sizes(tmp_path, shape):
    model, keys = tiny_model("gemma4_text", **SHAPES[shape]), EVERYTHING | SHAPES[shape]
    check(model, save(model, tmp_path))
    assert "per_layer_config" in json.loads((tmp_path / "config.json").read_text())
    older = {key: keys[key] for key in ("global_head_dim", "num_global_key_value_heads")}
    edit_config(tmp_path, ["per_layer_config"], **older)
    check(model, tmp_path)


@pytest.mark.parametrize(
    "overrides",
    [
        {"attention_bias": True, "tie_word_embeddings": False, "final_logit_softcapping": None},
        {"rms_norm_eps": 0.3},
        {"rope_parameters": ROPES},
    ],
    ids=["biases and an untied head", "a large epsilon", "other RoPEs"],
)
def test_options(tmp_path, overrides):
    model = tiny_model("gemma4_text", **overrides)
    check(model, save(model, tmp_path))


def test_the_defaults_of_transformers(tmp_path):
    """Layers 5 and 11 are full by the pattern, and layer 12 because it is the last."""
    sizes = {"num_hidden_layers": 13, "num_kv_shared_layers": 1, "enable_moe_block": False}
    model = tiny_model("gemma4_text", layer_types=None, **sizes)
    edit_config(save(model, tmp_path), ["layer_types", "rope_parameters", "tie_word_embeddings"])
    check(model, tmp_path)


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
def test_a_multimodal_checkpoint_runs_its_text_model(tmp_path, model_type):
    text = EVERYTHING | {"use_bidirectional_attention": "vision", "pad_token_id": 0}
    if model_type == "gemma4":
        tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        vision = tower | {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 16}
        vision, audio = vision | {"position_embedding_size": 4}, tower | {"output_proj_dims": 16}
    else:
        text |= SHAPES["31B"] | {"num_key_value_heads": 2}
        vision = {"mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16, "patch_size": 2}
        audio = {}
    parts = {"text_config": text, "vision_config": vision, "audio_config": audio}
    config = transformers.AutoConfig.for_model(model_type, **parts)
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    check(model, save(model, tmp_path))


def test_tensors_as_other_files_hold_them(tmp_path):
    """Shared layers keep their unused weights, and experts come one by one under `moe`."""

    def edit(tensors):
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.layers.2.self_attn.{name}.weight"] = torch.ones(1)
        for name in [name for name in tensors if ".experts." in name]:
            prefix, last = name.split(".experts.")
            parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for index, expert in enumerate(tensors.pop(name)):
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                    tensors[f"{prefix}.moe.experts.{index}.{part}.weight"] = weight.clone()

    model = tiny_model("gemma4_text")
    edit_tensors(save(model, tmp_path), edit)
    check(model, tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_weight_format(tmp_path, scheme):
    sizes = {"hidden_size_per_layer_input": 128, "moe_intermediate_size": 128, "head_dim": 32}
    modules = LINEARS + "|projection$|input_gate$"
    folder, oracle = quantized_checkpoint(
        tmp_path, SCHEMES[scheme], "gemma4_text", modules, **sizes
    )
    engine = open_engine(folder, device="cpu", dtype="float32")
    assert_engine_matches(engine, partial(oracle_logprobs, oracle), lengths=(40,))


def test_shared_layers_run_only_on_the_rows_that_give_logits(tmp_path, monkeypatch):
    save(tiny_model("gemma4_text"), tmp_path)
    engine = open_engine(tmp_path, device="reference", max_num_batched_tokens=64)
    rows, attend = [], SharedKvAttention.__call__

    def counted(layer, x, batch):
        rows.append(len(x))
        return attend(layer, x, batch)

    monkeypatch.setattr(SharedKvAttention, "__call__", counted)
    run(engine, [random_prompt(100), random_prompt(9, 1)], max_tokens=1)
    assert rows == [0, 0, 2, 2]  # two layers, in a chunk that samples nothing and in the next


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "'all' .*use_bidirectional_attention"),
        ({"hidden_activation": "silu"}, "hidden_activation"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers leaves layer 1 no cache"),
        ({"num_kv_shared_layers": 9}, "num_kv_shared_layers leaves layer 0 no cache"),
        ({"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input is less"),
        ({"moe_intermediate_size": None}, "enable_moe_block needs moe_intermediate_size"),
        ({"top_k_experts": 7}, "top_k_experts is more than the 6 experts"),
        ({"per_layer_config": {"1": {"sliding_window": 9}}}, "sliding_window.*per_layer_config"),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, "layer 3 differs"),
        ({"per_layer_config": {"4": {}}}, "per_layer_config names a layer past"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "not rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gemma4_unified_text"}, "hidden_size_per_layer_input"),
        (LARGE | {"model_type": "gemma4_unified_text"}, "enable_moe_block is not supported"),
    ],
)
def test_refusals(change, message):
    config = EVERYTHING | {"model_type": "gemma4_text"} | change
    with pytest.raises(CheckpointError, match=message):
        find_model(config).read(config)

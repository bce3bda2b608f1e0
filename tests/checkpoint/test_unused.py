"""A tensor that nothing reads is an error, unless published checkpoints carry it harmlessly."""

import re
from pathlib import Path

import pytest
import torch

from tests.support.drafts import RandomHead
from tests.support.engine import open_engine
from tests.support.quantized import SCHEMES, edit_tensors, quantized_checkpoint
from tests.support.tiny import FAMILIES, edit_config, save, tiny_model
from whimbrel.core.errors import CheckpointError
from whimbrel.quantize import Job

FLAGS = {"device": "reference", "max_model_len": 64}
STRAY = "model.layers.1.self_attn.gain.weight"


def add(folder, *names, value=2.0):
    edit_tensors(Path(folder), dict.fromkeys(names, lambda _: torch.full((1,), value)))
    return folder


def refusal(name):
    return pytest.raises(CheckpointError, match=re.escape(f"tensor {name} is not used"))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", *FAMILIES])
def test_every_family(tmp_path, family):
    add(save(tiny_model(family), tmp_path), STRAY)
    with pytest.raises(CheckpointError, match=re.escape(STRAY) + r" is not used [^(]*$"):
        open_engine(tmp_path, **FLAGS)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_format(tmp_path, scheme):
    name = "model.layers.0.mlp.down_proj.pre_quant_scale"
    with refusal(name):
        open_engine(add(quantized_checkpoint(tmp_path, SCHEMES[scheme])[0], name), **FLAGS)


def test_layers_and_scales_that_the_config_leaves_out(tmp_path):
    edit_config(save(tiny_model("llama"), tmp_path), num_hidden_layers=1)
    with refusal("model.layers.1.input_layernorm.weight"):
        open_engine(tmp_path, **FLAGS)
    with refusal("lm_head.weight_scale"):
        open_engine(add(save(tiny_model("llama"), tmp_path), "lm_head.weight_scale"), **FLAGS)


def test_the_error_has_the_stored_name(tmp_path):
    with refusal(f"language_model.{STRAY}"):
        open_engine(add(save(tiny_model("llama"), tmp_path), f"language_model.{STRAY}"), **FLAGS)
    with pytest.raises(CheckpointError, match=f"both mean {STRAY}"):
        open_engine(add(tmp_path, STRAY), **FLAGS)


@pytest.mark.parametrize(
    ("family", "names"),
    [
        (
            "llama",
            [
                "model.layers.0.self_attn.rotary_emb.inv_freq",
                "model.layers.0.self_attn.rotary_emb.cos_cached",
                "model.layers.0.self_attn.k_scale",
                "model.layers.0.self_attn.kv_scale",
                "model.layers.0.self_attn.v_proj.v_scale",
                "model.layers.0.self_attn.k_proj.output_scale",
                "model.layers.0.mlp.up_proj.input_scale",
                "model.layers.0.mlp.up_proj.input_zero_point",
                "v_head.summary.weight",
            ],
        ),
        (
            "qwen2",
            ["model.mm_projector.0.weight", "model.image_newline", "visual.merger.ln_q.bias"],
        ),
        ("gemma3_text", ["vision_tower.vision_model.post_layernorm.bias"]),
        ("llama4_text", ["vision_model.class_embedding", "multi_modal_projector.linear_1.weight"]),
        ("deepseek_v3", ["model.layers.2.enorm.weight", "model.layers.2.shared_head.head.weight"]),
        ("deepseek_v4", ["mtp.0.hc_head_base", "mtp.0.e_proj.scale"]),
        ("glm_moe_dsa", ["model.layers.1.self_attn.indexer.wk.weight"]),
    ],
)
def test_harmless_tensors(tmp_path, family, names):
    assert open_engine(add(save(tiny_model(family), tmp_path), *names), **FLAGS).limits.context


@pytest.mark.parametrize("scheme", ["compressed-int8", "compressed-fp8-channel"])
def test_a_symmetric_scheme_may_store_zero_points_of_zero(tmp_path, scheme):
    folder, _ = quantized_checkpoint(tmp_path, SCHEMES[scheme])
    name = "model.layers.0.mlp.down_proj.weight_zero_point"
    open_engine(add(folder, name, value=0.0), **FLAGS)
    with pytest.raises(CheckpointError, match=f"{name} is not zero"):
        open_engine(add(folder, name), **FLAGS)


def test_an_mtp_layer_is_checked_only_if_it_runs(tmp_path):
    model = tiny_model("deepseek_v3")
    RandomHead(model, "mtp").save_into(save(model, tmp_path))
    add(tmp_path, "model.layers.2.embed_tokens.weight", "model.layers.2.shared_head.head.weight")
    open_engine(tmp_path, speculative="mtp", **FLAGS)
    open_engine(add(tmp_path, name := "model.layers.2.gain"), **FLAGS)
    with refusal(name):
        open_engine(tmp_path, speculative="mtp", **FLAGS)


def test_drafts(tmp_path):
    model = tiny_model("llama", num_hidden_layers=3)
    folder = save(model, tmp_path / "model")
    head = RandomHead(model, "eagle3").save(tmp_path / "head", speculators=True)
    for draft in head, str(save(tiny_model("llama"), tmp_path / "smaller")):
        with refusal("gain"):
            open_engine(folder, speculative=add(draft, "gain"), **FLAGS)


def test_quantize_does_not_drop_a_tensor(tmp_path):
    with refusal(STRAY):
        Job(str(add(save(tiny_model("llama"), tmp_path), STRAY)))

"""The dense families against transformers, in float32."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support.engine import assert_engine_matches, open_engine
from tests.support.tiny import edit_config, oracle_logprobs, save, tiny_model
from whimbrel.layers.blocks import LayerSpec
from whimbrel.models.llama import LlamaConfig

DEVICES = ["reference", "cpu"]


def check(model, folder, device, **options):
    engine = open_engine(folder, device=device, dtype="float32", max_num_batched_tokens=29)
    assert_engine_matches(engine, partial(oracle_logprobs, model), **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("llama", {"hidden_size": 72, "intermediate_size": 50, "head_dim": 18}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
    ],
)
def test_family(tmp_path, device, model_type, overrides):
    model = tiny_model(model_type, **overrides)
    check(model, save(model, tmp_path), device, lengths=(300, 9))


ROPES = [
    {"rope_type": "linear", "factor": 3.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64},
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "beta_fast": 8,
        "beta_slow": 2,
        "truncate": False,
        "mscale": 2.0,
        "mscale_all_dim": 0.5,
    },
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "attention_factor": 0.8,
    },
]


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_rope_settings_in_every_spelling(tmp_path, rope, spelling):
    model = tiny_model("llama", rope_parameters=rope | {"rope_theta": 500.0})
    save(model, tmp_path)
    if spelling != "rope_parameters":
        scaling = {spelling if key == "rope_type" else key: value for key, value in rope.items()}
        edit_config(tmp_path, remove=["rope_parameters"], rope_theta=500, rope_scaling=scaling)
    check(model, tmp_path, "reference")


def test_partial_rope_in_interleaved_pairs(tmp_path, monkeypatch):
    """GLM-4's attention has it. Apart from that and a fused tensor, GLM-4 is Llama."""
    model = tiny_model("glm", head_dim=20, attention_bias=False)
    tensors = model.state_dict()
    for name in [name for name in tensors if "gate_up" in name]:
        for part, half in zip(("gate", "up"), tensors.pop(name).chunk(2), strict=True):
            tensors[name.replace("gate_up", part)] = half.clone()
    model.config.save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="llama")
    save_file(tensors, tmp_path / "model.safetensors")

    def layer(config, _):
        return LayerSpec(replace(config.attention, interleaved=True), config.mlp)

    monkeypatch.setattr(LlamaConfig, "default_rotary_factor", 1.0)
    monkeypatch.setattr(LlamaConfig, "layer", layer)
    check(model, tmp_path, "cpu")


def test_real_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    check(model, name, "cpu")

"""The families with recurrent layers against transformers, in float32."""

import math
from functools import partial

import pytest
import transformers
from safetensors.torch import save_file

from tests.support.engine import (
    assert_engine_matches,
    assert_same_answers,
    open_engine,
    random_prompt,
    run,
)
from tests.support.quantized import SCHEMES, quantized_hybrid
from tests.support.tiny import (
    HYBRID_FAMILIES,
    SIZES,
    edit_config,
    oracle_logprobs,
    randomized,
    save,
    tiny_model,
)
from whimbrel.backends.reference.linear import ReferenceLinear
from whimbrel.core.errors import CheckpointError
from whimbrel.models import read_config


def check(model, folder, device="cpu", **options):
    engine = open_engine(folder, device=device, dtype="float32", max_num_batched_tokens=29)
    assert_engine_matches(engine, partial(oracle_logprobs, model), **options)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("model_type", HYBRID_FAMILIES)
def test_family(tmp_path, device, model_type):
    model = tiny_model(model_type)
    check(model, save(model, tmp_path), device, lengths=(150, 2))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("qwen3_5_text", {"head_dim": 256, "linear_num_value_heads": 12, "attention_bias": True}),
        ("qwen3_5_text", {"partial_rotary_factor": 0.5, "rope_parameters": YARN}),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 2, "tie_word_embeddings": True}),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_next", {"decoder_sparse_step": 2, "linear_num_value_heads": 12}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
        ("lfm2", {"block_ffn_dim_multiplier": 1.5, "norm_eps": 0.1}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0}),
        ("granitemoehybrid", {"position_embedding_type": "rope", "mamba_n_groups": 2}),
        ("granitemoehybrid", {"mamba_proj_bias": True, "mamba_conv_bias": False}),
        ("granitemoehybrid", {"time_step_limit": (0.5, 1.0)}),
        ("granitemoehybrid", {"layer_types": ["mamba"] * 3, "use_cache": False}),
        ("nemotron_h", {"moe_latent_size": 32, "mlp_bias": True, "use_bias": True}),
        ("nemotron_h", {"n_group": 3, "topk_group": 2, "norm_topk_prob": False}),
        ("nemotron_h", {"time_step_limit": (0.5, 1.0)}),
        ("nemotron_h", {"hybrid_override_pattern": "E*--M", "use_cache": False}),
    ],
    ids=str,
)
def test_option(tmp_path, model_type, overrides):
    model = tiny_model(model_type, **overrides)
    check(model, save(model, tmp_path))


@pytest.mark.parametrize(
    ("model_type", "removed", "added"),
    [
        (
            "qwen3_next",
            ["layer_types", "rope_parameters"],
            {"full_attention_interval": 2, "rope_theta": 10000, "rope_scaling": None},
        ),
        (
            "lfm2",
            ["layer_types", "tie_word_embeddings"],
            {"full_attn_idxs": [1], "block_ff_dim": 200, "intermediate_size": 1},
        ),
        (
            "granitemoehybrid",
            ["time_step_limit"],
            {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"},
        ),
        (
            "nemotron_h",
            ["layers_block_type", "head_dim"],
            {"hybrid_override_pattern": "M-*ME", "attention_head_dim": 32, "rope_theta": 10000},
        ),
        ("nemotron_h", ["num_hidden_layers"], {"time_step_limit": [0.0, 1e308]}),
        ("nemotron_h", [], {"time_step_limit": [0.0, math.inf]}),
    ],
    ids=str,
)
def test_a_config_as_it_is_published(tmp_path, model_type, removed, added):
    model = tiny_model(model_type)
    edit_config(save(model, tmp_path), removed, **added)
    check(model, tmp_path)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "lfm2_moe", "nemotron_h"])
def test_experts_stacked_as_transformers_holds_them(tmp_path, model_type):
    model = tiny_model(model_type, tie_word_embeddings=False)
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    check(model, tmp_path)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_a_multimodal_checkpoint_runs_its_text_model(tmp_path, model_type):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    rope = {"rope_theta": 500.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=SIZES | HYBRID_FAMILIES[f"{model_type}_text"] | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 64, "patch_size": 2},
    )
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    check(model, save(model, tmp_path))


@pytest.mark.parametrize("scheme", ["awq", "gptq-desc-act", "compressed-mxfp4", "fp8-block"])
@pytest.mark.parametrize("model_type", HYBRID_FAMILIES)
def test_format(tmp_path, model_type, scheme):
    folder, oracle = quantized_hybrid(tmp_path, SCHEMES[scheme], model_type)
    check(oracle, folder)


@pytest.mark.parametrize("quantization", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("model_type", HYBRID_FAMILIES)
def test_rounding_while_loading(tmp_path, model_type, quantization):
    save(tiny_model(model_type), tmp_path)
    flags = {"dtype": "float32", "quantization": quantization, "calibrate": False}
    engines = (open_engine(tmp_path, device=device, **flags) for device in ("cpu", "reference"))
    params = {"max_tokens": 3, "temperature": 0, "logprobs": 2, "prompt_logprobs": 0}
    assert_same_answers(*(run(engine, [random_prompt(40)], **params) for engine in engines))


@pytest.mark.parametrize(
    ("model_type", "spared", "rounded"), [("qwen3_next", 8, 320), ("nemotron_h", 12, 384)]
)
def test_the_time_step_is_not_quantized_at_load(tmp_path, monkeypatch, model_type, spared, rounded):
    schemes, pack = {}, ReferenceLinear.pack

    def spy(self, parts, **options):
        schemes.update({part.shape[0]: options.get("quantization") for part in parts})
        return pack(self, parts, **options)

    monkeypatch.setattr(ReferenceLinear, "pack", spy)
    open_engine(save(tiny_model(model_type), tmp_path), device="reference", quantization="int4")
    assert (schemes[spared], schemes[rounded]) == (None, "int4")


@pytest.mark.parametrize("model_type", HYBRID_FAMILIES)
def test_dummy_weights_need_only_the_config(tmp_path, model_type):
    tiny_model(model_type).config.save_pretrained(tmp_path)
    engine = open_engine(tmp_path, device="cpu", load_format="dummy", quantization="int4")
    (answer,) = run(engine, [random_prompt(9)], max_tokens=3, logprobs=0)
    assert [-20 < scored.logprob < 0 for scored in answer.logprobs] == [True] * 3


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate false"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, 'output_gate_type "sigmoid"'),
        ("qwen3_5_text", {"linear_num_value_heads": 6}, "linear_num_value_heads is not a multiple"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 17}, "linear_conv_kernel_dim"),
        ("qwen3_5_text", {"partial_rotary_factor": 0.1}, "partial_rotary_factor leaves RoPE 3"),
        ("qwen3_next", {"layer_types": ["linear_attention"]}, "layer_types does not name every"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "sliding_attention"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu false"),
        ("lfm2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("granitemoehybrid", {"mamba_d_head": 8}, "mamba_d_head is not mamba_expand"),
        ("granitemoehybrid", {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"time_step_limit": [2.0, 1.0]}, "time_step_limit"),
        ("nemotron_h", {"hybrid_override_pattern": "MW"}, "hybrid_override_pattern"),
        ("nemotron_h", {"n_groups": 5}, "5 groups do not divide the 12 Mamba heads"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, 'mlp_hidden_act "silu"'),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window 8"),
    ],
    ids=str,
)
def test_a_config_that_is_refused(model_type, changes, message):
    config = SIZES | HYBRID_FAMILIES[model_type] | {"model_type": model_type}
    read_config(config)
    with pytest.raises(CheckpointError, match=message):
        read_config(config | changes)

"""Sliding windows, chunked attention, sinks, soft caps and FP8 KV caches, against transformers."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.engine import assert_engine_matches, open_engine, random_prompt, run
from tests.support.tiny import (
    FAMILIES,
    SIZES,
    VARIANT_FAMILIES,
    edit_config,
    oracle_logprobs,
    randomized,
    save,
    tiny_model,
)
from tests.support.toy import byte_tokenizer
from whimbrel import LLM, WhimbrelError
from whimbrel.core.errors import CheckpointError
from whimbrel.models import find_model


def check(model, folder, device="cpu", tolerance=1e-3, **flags):
    """Compare logprobs with transformers', on chunked prompts that are longer than any window."""
    engine = open_engine(folder, device=device, dtype="float32", max_num_batched_tokens=29, **flags)
    assert_engine_matches(engine, partial(oracle_logprobs, model), (140, 9), tolerance)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("model_type", VARIANT_FAMILIES)
def test_family(tmp_path, model_type, device):
    model = tiny_model(model_type)
    check(model, save(model, tmp_path), device)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("mistral", {"sliding_window": None}),
        ("mixtral", {"sliding_window": 40}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 33}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("gpt_oss", {"swiglu_limit": 1.0}),
        ("cohere", {"use_qk_norm": False}),
        ("llama4_text", {"attention_chunk_size": None, "use_qk_norm": False}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 33}),
        ("smollm3", {"no_rope_layers": [0, 1], "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_options(tmp_path, model_type, overrides):
    model = tiny_model(model_type, **overrides)
    check(model, save(model, tmp_path))


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("mistral", {"sliding_window": 21}),
        ("gemma2", {"sliding_window": 19}),
        ("llama4_text", {"attention_chunk_size": 25}),
    ],
)
def test_a_window_off_by_one_is_noticed(tmp_path, model_type, change):
    model = tiny_model(model_type)
    edit_config(save(model, tmp_path), **change)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(model, tmp_path)


def test_smollm3_with_the_defaults_of_transformers(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 33}
    model = tiny_model("smollm3", num_hidden_layers=4, no_rope_layer_interval=4, **window)
    absent = ["no_rope_layers", "no_rope_layer_interval", "layer_types", "rope_parameters"]
    edit_config(save(model, tmp_path), [*absent, "tie_word_embeddings"])
    check(model, tmp_path)


@pytest.mark.parametrize("model_type", ["llama4_text", "smollm3"])
def test_no_rope_layers_must_name_every_layer(model_type):
    config = SIZES | {"model_type": model_type, "no_rope_layers": [1]}
    with pytest.raises(CheckpointError, match="no_rope_layers does not name every layer"):
        find_model(config).read(config)


def test_gemma3_as_it_was_published(tmp_path):
    old = {
        "rope_theta": 5e4,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    model = tiny_model("gemma3_text", **old)
    edit_config(
        save(model, tmp_path), ["rope_parameters", "layer_types"], sliding_window_pattern=2, **old
    )
    check(model, tmp_path)


def test_gemma3_with_flat_defaults_beside_its_two_ropes(tmp_path):
    model = tiny_model("gemma3_text")
    both = model.config.rope_parameters
    mixed = both | {"rope_type": "default", "rope_theta": None}
    edit_config(save(model, tmp_path), rope_parameters=mixed)
    check(model, tmp_path)
    edit_config(tmp_path, rope_parameters=both | {"rope_type": "linear"})
    with pytest.raises(CheckpointError, match="rope_parameters has 'rope_type'"):
        open_engine(tmp_path, device="reference")


@pytest.mark.parametrize("model_type", VARIANT_FAMILIES)
def test_every_block_builds_the_mlp_of_its_spec(tmp_path, monkeypatch, model_type):
    model = tiny_model(model_type)
    family, built = find_model(model.config.to_dict()), set()
    original = family.layer

    def layer(config, index):
        spec = original(config, index)

        def build(scope):
            built.add(index)
            return spec.mlp.build(scope)

        return spec._replace(mlp=SimpleNamespace(build=build))

    monkeypatch.setattr(family, "layer", layer)
    open_engine(save(model, tmp_path), device="reference", max_model_len=64)
    assert built == set(range(model.config.num_hidden_layers))


def test_a_multimodal_checkpoint_runs_its_text_model(tmp_path):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(
        text_config=SIZES | FAMILIES["gemma3_text"] | {"final_logit_softcapping": None},
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = randomized(transformers.Gemma3ForConditionalGeneration(config))
    check(model, save(model, tmp_path))
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    with (
        LLM(tmp_path, chat_template="{{ messages }}") as llm,
        pytest.raises(WhimbrelError, match=r"'image_url' is not supported: .* only text"),
    ):
        llm.chat([message])


def test_old_pages_are_freed(tmp_path):
    save(tiny_model("gemma2"), tmp_path)
    flags = {"max_num_seqs": 1, "max_num_batched_tokens": 32}
    engine = open_engine(tmp_path, device="cpu", dtype="float32", **flags)
    assert engine.capacity.groups[1].pages * engine.capacity.page_size <= 160
    prompt = random_prompt(900)
    cold, warm, earlier = (
        run(engine, [each], seed=0, logprobs=1)[0] for each in (prompt, prompt, prompt[:500])
    )
    assert (cold, warm.cached_tokens) == (warm, 896)
    assert earlier.cached_tokens == 0  # its window is gone


def fp8_cache_error(folder, **flags):
    """Return the mean change in a prompt's logprobs when the KV cache is FP8."""

    def logprobs(**more):
        engine = open_engine(folder, dtype="float32", **{"device": "cpu"} | more)
        (answer,) = run(engine, [random_prompt(100)], max_tokens=1, prompt_logprobs=0)
        return np.array([each.logprob for each in answer.prompt_logprobs])

    return np.abs(logprobs(kv_cache_dtype="fp8", **flags) - logprobs()).mean()


def edit_tensors(folder, edit):
    tensors = load_file(path := folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, path)


@pytest.mark.parametrize(
    "model_type", ["llama", "qwen3", *VARIANT_FAMILIES, "deepseek_v3", "deepseek_v4"]
)
def test_an_fp8_cache_is_close(tmp_path, model_type):
    assert 1e-4 < fp8_cache_error(save(tiny_model(model_type), tmp_path)) < 0.3


@pytest.mark.parametrize("factor", [2.0**-14, 2.0**14])
def test_computed_scales_follow_the_weights(tmp_path, factor):
    plain = fp8_cache_error(save(tiny_model("llama"), tmp_path))

    def rescale(tensors):
        for name, tensor in tensors.items():
            tensor *= (
                {"k": factor, "v": factor, "q": 1 / factor, "o": 1 / factor}.get(name[-13], 1)
                if "attn." in name
                else 1
            )

    edit_tensors(tmp_path, rescale)
    assert fp8_cache_error(tmp_path) == pytest.approx(plain)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    "name",
    ["k_scale", "v_scale", "k_proj.k_scale", "v_proj.v_scale", "v_proj.output_scale", "kv_scale"],
)
def test_stored_scales_are_applied(tmp_path, name, device):
    save(tiny_model("llama"), tmp_path)
    errors = []
    for scale in (0.37, 1e-5):  # the second saturates nearly everything, and gives no NaN
        edit_tensors(
            tmp_path,
            lambda t, scale=scale: t.update(
                {f"model.layers.0.self_attn.{name}": torch.tensor(scale)}
            ),
        )
        errors.append(fp8_cache_error(tmp_path, device=device))
    assert errors[0] < 0.15 < 0.4 < errors[1]


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_keys_and_values_each_get_their_own_stored_scale(tmp_path, device):
    """Keys are huge and values tiny, so that neither survives the other's scale."""
    factors = {"q": 2.0**-10, "k": 2.0**10, "v": 2.0**-10, "o": 2.0**10}

    def rescale(tensors):
        for letter, factor in factors.items():
            tensors[f"model.layers.0.self_attn.{letter}_proj.weight"] *= factor
        for letter in "kv":
            tensors[f"model.layers.0.self_attn.{letter}_scale"] = torch.tensor(factors[letter] / 4)

    edit_tensors(save(tiny_model("llama"), tmp_path), rescale)
    assert fp8_cache_error(tmp_path, device=device) < 0.15


@pytest.mark.parametrize(
    ("scale", "message"), [([0.0], "must be positive"), ([1.0, 2.0], "one number")]
)
def test_bad_scales_are_refused(tmp_path, scale, message):
    save(tiny_model("llama"), tmp_path)
    edit_tensors(
        tmp_path, lambda t: t.update({"model.layers.1.self_attn.k_scale": torch.tensor(scale)})
    )
    open_engine(tmp_path, device="cpu")
    with pytest.raises(CheckpointError, match=f"layers.1.self_attn.k_scale .* {message}"):
        open_engine(tmp_path, device="cpu", kv_cache_dtype="fp8")


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_an_absurd_layer_count_is_refused(model_type):
    config = SIZES | {"model_type": model_type, "num_hidden_layers": 5000}
    with pytest.raises(CheckpointError, match=r"<= 4096 .*num_hidden_layers"):
        find_model(config).read(config)

"""The mixtures of experts against transformers, in float32."""

from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support.engine import (
    assert_engine_matches,
    assert_matches,
    open_engine,
    random_prompt,
    run,
)
from tests.support.tiny import EXPERT_FAMILIES, edit_config, oracle_logprobs, save, tiny_model
from whimbrel.backends.reference.linear import ReferenceLinear
from whimbrel.core.errors import CheckpointError

DEVICES = ["reference", "cpu"]


def check(model, folder, device, **options):
    engine = open_engine(folder, device=device, dtype="float32", max_num_batched_tokens=29)
    assert_engine_matches(engine, partial(oracle_logprobs, model), **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        *((family, {}) for family in EXPERT_FAMILIES),
        ("granitemoe", {"hidden_size": 72, "intermediate_size": 52, "tie_word_embeddings": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "num_hidden_layers": 4, "head_dim": 32}),
        ("mixtral", {"num_experts_per_tok": 6}),
    ],
    ids=str,
)
def test_family(tmp_path, device, model_type, overrides):
    model = tiny_model(model_type, **overrides)
    check(model, save(model, tmp_path), device)


@pytest.mark.parametrize("model_type", EXPERT_FAMILIES)
def test_experts_stacked_as_transformers_holds_them(tmp_path, model_type):
    model = tiny_model(model_type)
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    check(model, tmp_path, "reference")


def test_qwen3_moe_with_the_published_key_for_its_experts(tmp_path):
    model = tiny_model("qwen3_moe")
    edit_config(save(model, tmp_path), remove=["num_local_experts"], num_experts=6)
    check(model, tmp_path, "reference")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", EXPERT_FAMILIES)
def test_dummy_weights_need_only_the_config(tmp_path, device, model_type):
    tiny_model(model_type).config.save_pretrained(tmp_path)
    engine = open_engine(tmp_path, device=device, load_format="dummy", quantization="int4")
    (answer,) = run(engine, [random_prompt(9)], max_tokens=3, logprobs=0)
    assert [-20 < scored.logprob < 0 for scored in answer.logprobs] == [True] * 3


def test_the_router_is_not_quantized_at_load(tmp_path, monkeypatch):
    schemes, pack = {}, ReferenceLinear.pack

    def spy(self, parts, **options):
        schemes[parts[0].shape] = options.get("quantization")
        return pack(self, parts, **options)

    monkeypatch.setattr(ReferenceLinear, "pack", spy)
    open_engine(save(tiny_model("mixtral"), tmp_path), device="reference", quantization="int4")
    assert (schemes[6, 64], schemes[128, 64]) == (None, "int4")


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok is more than the 6"),
        ("mixtral", {"num_local_experts": 7}, r"moe.gate.weight has shape \[6, 64\]"),
        ("granitemoe", {"intermediate_size": 64}, r"input_linear.weight has shape \[6, 256, 64\]"),
    ],
)
def test_a_config_that_disagrees_is_refused(tmp_path, model_type, changes, message):
    edit_config(save(tiny_model(model_type), tmp_path), **changes)
    with pytest.raises(CheckpointError, match=message):
        open_engine(tmp_path, device="reference")


@pytest.mark.slow
def test_real_granite():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(
        "Curlews breed on open moors and"
    )
    engine = open_engine(name, device="cpu", dtype="float32", max_model_len=64)
    (answer,) = run(engine, [prompt], max_tokens=4, seed=1, logprobs=4, prompt_logprobs=4)

    # The oracle runs in float32 too, but widens one layer at a time, which saves 5 GB.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        module.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.to("meta") and None)
    assert_matches(prompt, answer, oracle_logprobs(model, prompt + answer.tokens))

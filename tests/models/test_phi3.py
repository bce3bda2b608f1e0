"""Phi-3's LongRoPE, whose frequencies depend on a request's length, against transformers."""

from functools import partial

import numpy as np
import pytest

from tests.models.test_variants import check
from tests.support.engine import assert_engine_matches, open_engine, random_prompt, run
from tests.support.quantized import SCHEMES, quantized_checkpoint
from tests.support.tiny import FAMILIES, SIZES, edit_config, oracle_logprobs, save, tiny_model
from whimbrel.core.errors import CheckpointError
from whimbrel.models import read_config

SWITCH = FAMILIES["phi3"]["original_max_position_embeddings"]
LONGROPE = FAMILIES["phi3"]["rope_parameters"]
FLAGS = {"device": "cpu", "dtype": "float32", "max_num_batched_tokens": 61}
PARAMS = {"max_tokens": 14, "temperature": 0, "logprobs": 2, "ignore_eos": True}


def assert_each_token_matches(model, prompt, answer):
    """transformers chooses its frequencies by the length of its input, so it runs once a token."""
    assert len(answer.logprobs) == PARAMS["max_tokens"]
    for count, scored in enumerate(answer.logprobs):
        expected = oracle_logprobs(model, prompt + answer.tokens[:count])[-1]
        ids, values = zip((scored.token, scored.logprob), *scored.top, strict=True)
        np.testing.assert_allclose(values, expected[list(ids)], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "mode", ["plain", "window", "overlapped", "little memory", "ngram", "chain", "tree"]
)
def test_requests_that_grow_past_the_switch(tmp_path, monkeypatch, mode):
    """They share a prefix with a request that stays short, and with one that starts long."""
    model = tiny_model("phi3", sliding_window=40 if mode == "window" else None)
    draft = {"speculative": str(save(model, tmp_path)), "speculative_adaptive": False}
    flags = {
        "little memory": {"max_total_tokens": 192},
        "ngram": draft | {"speculative": "ngram"},
        "chain": draft,
        "tree": draft | {"speculative_topk": 2},
    }
    if mode == "overlapped":
        monkeypatch.setattr("whimbrel.backends.cpu.CpuBackend.steps_ahead", 1)
    engine, stem = open_engine(tmp_path, **FLAGS | flags.get(mode, {})), random_prompt(SWITCH + 1)
    prompts = [stem[:70], stem[: SWITCH - 7], stem[:SWITCH], stem]
    answers = run(engine, prompts, **PARAMS) + run(engine, prompts[1:2], **PARAMS)
    for prompt, answer in zip([*prompts, prompts[1]], answers, strict=True):
        assert_each_token_matches(model, prompt, answer)
    assert engine.load().pages_in_use == 0
    assert (engine.load().accepted > engine.load().verified) >= (mode in ("chain", "tree"))


def test_each_set_of_frequencies_has_its_own_prefix_cache(tmp_path):
    engine, stem = open_engine(save(tiny_model("phi3"), tmp_path), **FLAGS), random_prompt(200)
    hits = [run(engine, [stem[:n]], max_tokens=1)[0].cached_tokens for n in (70, 140, 80, 200)]
    assert hits == [0, 0, 64, 128]


@pytest.mark.parametrize(
    "rope",
    [{"rope_type": "default"}, LONGROPE | {"factor": 3.0}, LONGROPE | {"attention_factor": 0.8}],
)
def test_options(tmp_path, rope):
    model = tiny_model("phi3", rope_parameters=rope, sliding_window=20)
    check(model, save(model, tmp_path))


@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_as_it_was_published(tmp_path, name):
    model = tiny_model("phi3")
    scaling = {"type": name} | {key: LONGROPE[key] for key in ("short_factor", "long_factor")}
    edit_config(save(model, tmp_path), ["rope_parameters"], rope_scaling=scaling)
    check(model, tmp_path)


@pytest.mark.parametrize("scheme", ["awq", "gptq-desc-act", "compressed-mxfp4", "fp8-block"])
def test_quantised(tmp_path, scheme):
    folder, oracle = quantized_checkpoint(tmp_path, SCHEMES[scheme], "phi3", hidden_size=64)
    engine = open_engine(folder, device="cpu", dtype="float32")
    assert_engine_matches(engine, partial(oracle_logprobs, oracle), lengths=(70,))


@pytest.mark.parametrize(
    ("family", "rope", "message"),
    [
        ("llama", LONGROPE, "longrope is not supported in this family"),
        ("phi3", LONGROPE | {"long_factor": [1.0]}, "not one for each pair"),
        ("phi3", {"rope_type": "longrope"}, "short_factor and long_factor"),
        ("phi3", LONGROPE | {"long_mscale": 1.2}, "long_mscale"),
    ],
)
def test_bad_configs_are_refused(family, rope, message):
    with pytest.raises(CheckpointError, match=message):
        read_config(
            SIZES | FAMILIES.get(family, {}) | {"model_type": family, "rope_parameters": rope}
        )


def test_a_draft_must_switch_where_the_model_does(tmp_path):
    draft = save(tiny_model("llama"), tmp_path / "draft")
    with pytest.raises(CheckpointError, match="LongRoPE"):
        open_engine(save(tiny_model("phi3"), tmp_path), speculative=str(draft), **FLAGS)

"""Logits that are NaN or infinite fail their own request, and no other."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import toy
from tests.support.engine import open_engine, run
from tests.support.serving import serving
from whimbrel import LLM, SamplingParams
from whimbrel.core.errors import GenerationError

BAD, GOOD = [40, 7, 41], [40, 8, 41]  # token 7 has a NaN in its embedding


def edit_weights(folder, name, place, value):
    tensors = load_file(folder / "model.safetensors")
    tensors[name][place] = value
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    folder = toy.babbler(tmp_path_factory.mktemp("damaged"))
    return edit_weights(folder, "model.embed_tokens.weight", (7, 0), np.nan)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"seed": 1, "top_k": 5, "top_p": 0.9},
        {"seed": 1, "logprobs": 2},
        {"max_tokens": 0, "prompt_logprobs": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "flags", [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"device": "reference"}], ids=str
)
def test_only_that_request_fails(damaged, flags, params):
    engine = open_engine(damaged, **{"device": "cpu", "max_model_len": 64} | flags)
    params = {"max_tokens": 3, "logit_bias": {7: -100}} | params
    with np.errstate(invalid="ignore"):
        bad, good = run(engine, [BAD, GOOD], **params)
    assert (bad.finish_reason, bad.tokens) == ("error", [])
    assert good.finish_reason == "length"
    assert good.tokens == run(engine, [GOOD], **params)[0].tokens
    assert engine.load().pages_in_use == 0


@pytest.mark.parametrize("speculative", [None, "ngram"])
def test_an_answer_fails_where_it_meets_the_nan(damaged, speculative):
    flags = {"speculative": speculative, "speculative_adaptive": False}
    engine = open_engine(damaged, device="cpu", max_model_len=64, **flags)
    (answer,) = run(engine, [GOOD * 3], temperature=0, logit_bias={7: 100}, logprobs=1)
    assert (answer.finish_reason, answer.tokens) == ("error", [7])


@pytest.mark.parametrize("quantization", [None, "int4", "int8", "fp8"])
def test_neither_rounding_nor_a_short_softmax_hides_a_nan(tmp_path, quantization):
    name = "model.layers.0.input_layernorm.weight"
    folder = edit_weights(toy.babbler(tmp_path), name, 3, np.nan)
    engine = open_engine(folder, device="cpu", max_model_len=64, quantization=quantization)
    (answer,) = run(engine, [GOOD], seed=0)
    assert (answer.finish_reason, answer.tokens) == ("error", [])


@pytest.mark.parametrize("part", ["k_proj", "v_proj"])
def test_a_float16_cache_does_not_clip(tmp_path, part):
    large = np.random.default_rng(0).normal(0, 15_000, (64, 64)).clip(-65_000, 65_000)
    edit_weights(toy.babbler(tmp_path), f"model.layers.0.self_attn.{part}.weight", ..., large)
    reasons = [
        run(open_engine(tmp_path, device="cpu", dtype=dtype), [GOOD], ignore_eos=True)[0]
        for dtype in ("float16", "bfloat16")
    ]
    assert [answer.finish_reason for answer in reasons] == ["error", "length"]


def test_llm_raises_and_goes_on(damaged):
    params = SamplingParams(temperature=0, max_tokens=2, logit_bias={7: -100})
    with LLM(damaged, device="cpu", max_model_len=64) as llm:
        with pytest.raises(GenerationError, match="NaN or infinite"):
            llm.generate([GOOD, BAD], params)
        with pytest.raises(GenerationError, match="NaN or infinite"):
            list(llm.stream(BAD, params))
        assert len(llm.generate(GOOD, params)[0].outputs[0].token_ids) == 2


def test_the_server_says_why_and_goes_on(damaged):
    with serving(damaged, "--device=cpu", "--threads=1", "--max-model-len=64") as server:
        body = {"prompt": BAD, "max_tokens": 2, "logit_bias": {"7": -100}}
        reply = server.call("/v1/completions", body)
        assert reply.status == 500
        assert "NaN or infinite" in json.loads(reply.data)["error"]["message"]
        assert b"NaN or infinite" in server.call("/v1/completions", body | {"stream": True}).data
        assert server.post("/v1/completions", **body | {"prompt": GOOD})["choices"]
        server.wait_until_idle()
        assert "Traceback" not in server.log

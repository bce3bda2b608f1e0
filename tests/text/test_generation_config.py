"""generation_config.json, against what transformers generates under it."""

import pytest
import torch
import transformers

from tests.support import toy
from tests.text.test_prompts import HELLO, configure
from whimbrel import LLM, SamplingParams
from whimbrel.core.errors import CheckpointError

PROMPT = [5, 6, 7, 8]


@pytest.fixture
def folder(tmp_path):
    return toy.babbler(tmp_path, layers=1, context=64)


def set_defaults(folder, **keys):
    configure(folder, "generation_config.json", **keys)


def load(folder, **flags):
    return LLM(folder, device="cpu", dtype="float32", threads=1, **flags)


def generated(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=48)
    return tokens[0, len(PROMPT) :].tolist()


RULES = {
    "suppress_tokens": lambda free: {"suppress_tokens": free[:3]},
    "begin_suppress_tokens": lambda free: {"begin_suppress_tokens": free[:2]},
    "bad words of one token": lambda free: {"bad_words_ids": [[free[1]], [free[4]]]},
    "bad words of several": lambda free: {"bad_words_ids": [free[2:5], [free[0], 9, free[1]]]},
    "a bad word begun in the prompt": lambda free: {"bad_words_ids": [[*PROMPT[-2:], free[0]]]},
    "no_repeat_ngram_size": lambda _: {"no_repeat_ngram_size": 1},
    "no repeated pairs": lambda _: {"no_repeat_ngram_size": 2, "repetition_penalty": 0.1},
    "min_new_tokens": lambda free: {"min_new_tokens": 5, "eos_token_id": free[2]},
}


@pytest.mark.parametrize("rule", RULES)
def test_forbidden_tokens(folder, rule):
    free = generated(folder)
    set_defaults(folder, do_sample=False, **RULES[rule](free))
    wanted = generated(folder)
    assert wanted != free
    draft_tokens = {"speculative": "ngram", "speculative_adaptive": False}
    with load(folder, **draft_tokens if rule == "no repeated pairs" else {}) as llm:
        (result,) = llm.generate([PROMPT], llm.default_params(max_tokens=48))
    assert result.outputs[0].token_ids == wanted


def test_no_bias_brings_back_a_suppressed_token(folder):
    set_defaults(folder, suppress_tokens=[9])
    with load(folder) as llm:
        (result,) = llm.generate([PROMPT], SamplingParams(logit_bias={9: 100, 10: 50}, seed=0))
    assert set(result.outputs[0].token_ids) == {10}


def test_a_malformed_rule_is_refused(folder):
    set_defaults(folder, bad_words_ids=[1, 2])
    with pytest.raises(CheckpointError, match="bad_words_ids"):
        load(folder)


def test_max_new_tokens_bounds_an_answer_that_has_no_limit(folder):
    set_defaults(folder, max_new_tokens=20, suppress_tokens=[257])
    with load(folder) as llm:
        results = llm.generate([PROMPT, [5] * 60]) + llm.chat(HELLO)
        results += llm.generate([PROMPT], llm.default_params(max_tokens=30))
    assert [len(each.outputs[0].token_ids) for each in results] == [20, 4, 20, 30]


def test_penalties_and_stop_strings_are_defaults(folder):
    given = {"presence_penalty": 2.0, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
    set_defaults(folder, stop_strings=["User:"], **given)
    with load(folder) as llm:
        assert llm.default_params() == SamplingParams(stop=["User:"], **given)

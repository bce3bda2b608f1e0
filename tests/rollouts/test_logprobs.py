"""Logprobs as a trainer needs them, and tokens without text."""

import numpy as np
import pytest
import torch
import transformers

from tests.support import toy
from tests.support.rollouts import PROMPT, open_llm
from tests.support.tiny import oracle_logprobs
from whimbrel import SamplingParams
from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import StructuredOutputsParams


@pytest.fixture(scope="module")
def llm(trained):
    flags = {"dtype": "float32", "logprobs_mode": "processed_logprobs"}
    with open_llm(trained().old_folder, **flags) as llm:
        yield llm


def sample(llm, prompt=PROMPT, **params):
    params = SamplingParams(**{"seed": 1, "logprobs": 0, "ignore_eos": True} | params)
    return llm.generate(prompt, params, use_tqdm=False)[0]


def logprobs(tokens, rows):
    return [row[token].logprob for token, row in zip(tokens, rows, strict=True)]


def test_processed_logprobs_are_those_of_transformers(llm, trained):
    (output,) = sample(llm, temperature=0.7, top_k=30, top_p=0.9, presence_penalty=0.5).outputs
    tokens, expected = output.token_ids, []
    rows = torch.tensor(oracle_logprobs(trained().old, PROMPT + tokens))[len(PROMPT) - 1 :]
    process = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(30),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    for at, token in enumerate(tokens):
        rows[at, list(set(tokens[:at]))] -= 0.5
        expected.append(process(None, rows[at, None]).log_softmax(1)[0, token])
    np.testing.assert_allclose(logprobs(tokens, output.logprobs), expected, atol=1e-3)


def test_sampled_and_rescored_logprobs_are_the_same_bits(llm):
    for output in sample(llm, n=3, max_tokens=40).outputs:
        tokens = output.token_ids
        rescored = sample(llm, PROMPT + tokens, max_tokens=1, prompt_logprobs=0).prompt_logprobs
        assert logprobs(tokens, output.logprobs) == logprobs(tokens, rescored[len(PROMPT) :])


def test_labels_and_tokens_without_text(tmp_path):
    choice = StructuredOutputsParams(choice=["a", "b", "c"])
    with open_llm(toy.babbler(tmp_path), logprobs_mode="processed_logprobs") as llm:
        (output,) = sample(llm, "Hi", structured_outputs=choice, logprobs=3, max_tokens=1).outputs
        chances = {it.decoded_token: np.exp(it.logprob) for it in output.logprobs[0].values()}
        assert sorted(chances) == ["a", "b", "c"]
        assert sum(chances.values()) == pytest.approx(1)

        plain, bare = (sample(llm, "Hi", detokenize=it).outputs[0] for it in (True, False))
        assert plain.text
        assert (bare.text, bare.token_ids) == ("", plain.token_ids)


@pytest.mark.parametrize("bad", [[], [999], [1] * 300, {"promt": "a"}])
def test_an_error_names_the_bad_prompt(llm, bad):
    with pytest.raises(RequestError, match="the prompt at index 2"):
        llm.generate([[1], [2], bad, [3]], use_tqdm=False)

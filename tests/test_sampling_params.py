"""Each sampling setting, from `LLM` down to the tokens that the back end draws."""

import json

import pytest
import torch
import transformers

from tests.support import toy
from whimbrel import LLM, SamplingParams

PROMPT = "The quick brown fox jumps over the lazy dog, 0123456789 times."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="module")
def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def llm(request, folder):
    with LLM(folder, device=request.param, dtype="float32", threads=1) as llm:
        yield llm


def token_ids(results):
    return [tuple(output.token_ids) for result in results for output in result.outputs]


def best_tokens(oracle, prompt, answer, params):
    """The likeliest token at each place of `answer`, under the penalties of `params`.

    Repetition is transformers' own and counts the prompt. Frequency and presence follow OpenAI's
    formula, and count only the answer.
    """
    ids = torch.tensor([prompt + answer])
    with torch.no_grad():
        logits = oracle(ids).logits[:, len(prompt) - 1 : -1]
    repetition = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
    counts, best = torch.zeros(logits.shape[-1]), []
    for index, token in enumerate(answer):
        scores = repetition(ids[:, : len(prompt) + index], logits[:, index])
        scores = scores - counts * params.frequency_penalty - (counts > 0) * params.presence_penalty
        best.append(int(scores.argmax()))
        counts[token] += 1
    return best


@pytest.mark.parametrize(
    "penalties",
    [
        {"presence_penalty": 0.4},
        {"presence_penalty": -0.6},
        {"frequency_penalty": 0.4},
        {"repetition_penalty": 1.3},
        {"repetition_penalty": 0.8},
        {"presence_penalty": 0.9, "frequency_penalty": -0.3, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_penalties_follow_their_formulas(llm, oracle, penalties):
    params = SamplingParams(temperature=0, max_tokens=80, ignore_eos=True, **penalties)
    (result,) = llm.generate(PROMPT, params)
    prompt, answer = result.prompt_token_ids, result.outputs[0].token_ids
    assert answer == best_tokens(oracle, prompt, answer, params)
    assert answer != best_tokens(oracle, prompt, answer, SamplingParams())


def test_each_bit_of_a_seed_changes_the_answer(llm):
    seeds = [0, *(2**bit for bit in range(64))]
    params = [SamplingParams(seed=seed, max_tokens=8, ignore_eos=True) for seed in seeds]
    answers = token_ids(llm.generate(["Go"] * len(seeds), params))
    assert len(set(answers)) == len(seeds)
    assert token_ids(llm.generate("Go", params[-1])) == answers[-1:]


def test_requests_in_one_step_each_get_as_many_logprobs_as_they_ask_for(llm):
    counts = [1, 5, None, 0, 3]
    params = [SamplingParams(temperature=0, max_tokens=2, logprobs=count) for count in counts]
    outputs = [result.outputs[0] for result in llm.generate(["Go"] * len(counts), params)]
    sizes = [output.logprobs and [len(row) for row in output.logprobs] for output in outputs]
    assert sizes == [[1, 1], [5, 5], None, [1, 1], [3, 3]]  # the chosen token is always listed


@pytest.mark.parametrize("do_sample", [False, True])
def test_do_sample_false_makes_the_default_greedy(tmp_path, do_sample):
    settings = {"do_sample": do_sample, "temperature": 1.5}
    (toy.babbler(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    with LLM(tmp_path, threads=1) as llm:
        greedy = token_ids(llm.generate("Go", SamplingParams(temperature=0)))
        by_default = token_ids(llm.generate("Go", llm.default_params(seed=0)))
        on_request = token_ids(llm.generate("Go", llm.default_params(seed=0, temperature=1.5)))
    assert on_request != greedy
    assert by_default == (on_request if do_sample else greedy)

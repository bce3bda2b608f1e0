"""Compares an engine whose weights have changed with a fresh load."""

from functools import cache

from tests.support.engine import random_prompt
from whimbrel import LLM, SamplingParams

PROMPT = random_prompt(70)  # which fills a page, so that a stale one would be found


def open_llm(folder, **flags):
    return LLM(folder, **{"device": "cpu", "threads": 1, "max_model_len": 256} | flags)


def answer(llm, tokens=4):
    params = SamplingParams(max_tokens=tokens, seed=1, logprobs=0, ignore_eos=True)
    (output,) = llm.generate(PROMPT, params, use_tqdm=False)[0].outputs
    return output.token_ids, output.cumulative_logprob


@cache
def fresh(folder, tokens=4, **flags):
    with open_llm(folder, **flags) as llm:
        return answer(llm, tokens)


def check_updates(pair, **flags):
    """Take new tensors, sleep at both levels, and go back to the old folder."""
    expected = fresh(pair.new_folder, **{k: v for k, v in flags.items() if k != "speculative"})
    with open_llm(pair.old_folder, **flags) as llm:
        before = answer(llm)
        llm.update_weights(pair.new.state_dict())
        assert answer(llm) == expected != before
        llm.sleep(1)
        llm.wake_up()
        assert answer(llm) == expected
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(pair.old_folder)
        assert answer(llm) == before

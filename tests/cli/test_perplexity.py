"""What rounding costs a real model, on the one long English text that every checkout has."""

import math

import pytest

from tests.support.toy import SMOLLM
from whimbrel import LLM, SamplingParams


def test_rounding_costs_little(request):
    text = " ".join((request.config.rootpath / "LICENSE").read_text().split())

    def perplexity(**flags):
        with LLM(SMOLLM, device="cpu", **flags) as llm:
            (result,) = llm.generate(
                llm.tokenize(text)[:512], SamplingParams(max_tokens=0, prompt_logprobs=0)
            )
        rows = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
        return math.exp(-sum(row[token].logprob for token, row in rows) / 511)

    exact = perplexity(dtype="float32")
    assert perplexity(quantization="int8") == pytest.approx(exact, rel=0.02)
    assert perplexity(kv_cache_dtype="fp8") == pytest.approx(exact, rel=0.04)
    plain = perplexity(quantization="int4", calibrate=False)
    assert exact < plain < 1.6 * exact
    assert perplexity(quantization="int4") - exact < 0.6 * (plain - exact)

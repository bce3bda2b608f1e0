"""Positions past 4,096, where RoPE's table is first extended, against transformers."""

import pytest

from tests.support.engine import assert_matches, open_engine, random_prompt, run
from tests.support.tiny import oracle_logprobs, save, tiny_model

SMALL = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Gemma 3 has two tables: one for its windowed layer and one for its full layer."""
    model = tiny_model("gemma3_text", max_position_embeddings=8192, **SMALL)
    model.set_attn_implementation("sdpa")  # eager attention would hold every score at once
    return model, save(model, tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("length", [4090, 4200], ids=["in the answer", "in the prompt"])
def test_rope_past_position_4096(gemma, device, length):
    model, folder = gemma
    # No chunk of 500 tokens ends at 4,096, so the long prompt crosses it within a step.
    engine = open_engine(folder, device=device, dtype="float32", max_num_batched_tokens=500)
    prompt = random_prompt(length)

    (answer,) = run(engine, [prompt], max_tokens=16, seed=0, logprobs=4, prompt_logprobs=0)

    assert len(answer.tokens) == 16
    assert_matches(prompt, answer, oracle_logprobs(model, prompt + answer.tokens))

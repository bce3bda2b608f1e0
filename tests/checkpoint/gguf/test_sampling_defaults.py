"""A GGUF file's `general.sampling` keys act as generation_config.json does."""

import pytest

from tests.support.gguf_file import gguf_checkpoint
from whimbrel import LLM


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_they_become_the_defaults(tmp_path, temperature):
    def edit(writer):
        writer.add_sampling_temp(temperature)
        writer.add_sampling_top_k(20)
        writer.add_sampling_top_p(0.8)
        writer.add_sampling_min_p(0.05)
        writer.add_sampling_penalty_repeat(1.1)

    path, _ = gguf_checkpoint(tmp_path, "Q8_0", edit=edit, hidden_size=32, intermediate_size=32)
    with LLM(path, device="reference") as llm:
        params = llm.default_params()
    assert (params.temperature, params.repetition_penalty) == (temperature, 1.1)
    assert (params.top_k, params.top_p, params.min_p) == (20, 0.8, 0.05)

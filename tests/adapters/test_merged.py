"""An adapter that is named as the model, or that lies beside its weights."""

import json

import pytest

from tests.support.adapters import EVERYTHING, adapted, answer, assert_matches_peft
from tests.support.tiny import save, tiny_model
from whimbrel import LLM, WhimbrelError
from whimbrel.quantize.job import Job

EXACT = {"device": "cpu", "dtype": "float32", "threads": 1, "max_total_tokens": 2048}


def name_base(adapter, base):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))


@pytest.mark.parametrize(
    ("family", "tied", "options"),
    [
        ("llama", True, {"targets": EVERYTHING}),
        ("llama", True, {"targets": ["q_proj", "embed_tokens"]}),
        ("llama", True, {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("deepseek_v3", False, {"targets": ["kv_b_proj", "q_a_proj"]}),
    ],
)
def test_an_adapter_as_the_model(tmp_path, family, tied, options):
    model = tiny_model(family, tie_word_embeddings=tied)
    _, tuned = adapted(model, tmp_path / "adapter", **options)
    name_base(tmp_path / "adapter", str(save(model, tmp_path / "base")))
    with LLM(tmp_path / "adapter", **EXACT) as llm:
        assert_matches_peft(answer(llm, [None], prompt_logprobs=0), [tuned])


def test_an_adapter_beside_the_weights(tmp_path):
    model = tiny_model("llama")
    _, tuned = adapted(model, save(model, tmp_path))
    name_base(tmp_path, "./elsewhere")
    with LLM(tmp_path, **EXACT) as llm:
        assert_matches_peft(answer(llm, [None], prompt_logprobs=0), [tuned])
    with pytest.raises(WhimbrelError, match="holds a LoRA adapter"):
        Job(str(tmp_path))
    (tmp_path / "adapter_model.safetensors").unlink()  # a config alone changes nothing
    with LLM(tmp_path, **EXACT) as llm:
        assert_matches_peft(answer(llm, [None], prompt_logprobs=0), [model])


def test_a_base_that_is_missing_or_another(tmp_path):
    adapted(tiny_model("llama"), tmp_path / "adapter")
    name_base(tmp_path / "adapter", str(tmp_path / "base"))
    with pytest.raises(WhimbrelError, match=r"base model cannot be opened.*--lora-modules"):
        LLM(tmp_path / "adapter", **EXACT)
    save(tiny_model("llama", num_hidden_layers=1), tmp_path / "base")
    with pytest.raises(WhimbrelError, match=r"has no matrix model\.layers\.1"):
        LLM(tmp_path / "adapter", **EXACT)

"""`hf_overrides`, `tokenizer` and Mistral's tekken.json."""

import json
import sys
from functools import partial
from importlib.resources import files

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support.engine import assert_engine_matches, open_engine
from tests.support.tiny import oracle_logprobs, save, tiny_model
from whimbrel import LLM
from whimbrel.checkpoint import Source, open_checkpoint
from whimbrel.checkpoint.overrides import overridden
from whimbrel.core.errors import CheckpointError, SettingsError

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def test_overrides_reach_the_model_and_keep_its_rope_base(tmp_path):
    save(tiny_model("llama", rope_parameters={"rope_theta": 500.0}), tmp_path)
    oracle = tiny_model("llama", rope_parameters=YARN | {"rope_theta": 500.0}, rms_norm_eps=0.1)
    overrides = {"rope_scaling": YARN, "rms_norm_eps": 0.1}
    engine = open_engine(tmp_path, device="cpu", hf_overrides=overrides)
    assert_engine_matches(engine, partial(oracle_logprobs, oracle), lengths=(40,))
    sources = Source(), Source(hf_overrides=overrides)
    assert len({open_checkpoint(str(tmp_path), source=it).fingerprint() for it in sources}) == 2


@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_theta": 9}, YARN | {"rope_theta": 9}),
        ({"rope_scaling": None}, {"rope_theta": 5}),
        (
            {"text_config": {"rope_parameters": {"factor": 2}}},
            YARN | {"rope_theta": 5, "factor": 2},
        ),
    ],
)
def test_overrides_reach_the_text_part(overrides, rope):
    config = {"text_config": {"rope_parameters": YARN | {"rope_theta": 5}}}
    assert overridden(config, overrides)["text_config"]["rope_parameters"] == rope


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    """Mistral's own file, cut to its first 3,000 tokens."""
    content = json.loads((files("mistral_common") / "data/tekken_240718.json").read_text())
    content["config"]["default_vocab_size"] = 4000
    path = tmp_path_factory.mktemp("mistral") / "tekken.json"
    path.write_text(json.dumps(content | {"vocab": content["vocab"][:3000]}))
    return path


def test_tekken_gives_the_ids_of_mistrals_library(tmp_path, tekken):
    theirs = MistralTokenizer.from_file(tekken)
    text = "The whimbrel's 1,234 km:\n\n  flüge über 東京 🐦"
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    save(tiny_model("mistral", vocab_size=4000), tmp_path)
    with LLM(tmp_path, tokenizer=tekken.parent, device="cpu", threads=1) as llm:
        ours = llm.get_tokenizer()
        assert ours.encode(text) == theirs.instruct_tokenizer.tokenizer.encode(text, True, False)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
        assert ours.apply_chat_template(messages, add_generation_prompt=True) == (
            theirs.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
        )


def test_tokenizers_that_cannot_be_read(tmp_path, monkeypatch):
    save(tiny_model("mistral"), tmp_path)
    with pytest.raises(CheckpointError, match=r"is no folder with tokenizer\.json"):
        LLM(tmp_path, tokenizer=tmp_path / "config.json")
    (tmp_path / "tekken.json").write_text('{"config": {}}')
    with pytest.raises(CheckpointError, match=r"tekken\.json is damaged"):
        LLM(tmp_path)
    monkeypatch.setitem(sys.modules, "mistral_common", None)
    with pytest.raises(SettingsError, match=r"whimbrel\[mistral\]"):
        LLM(tmp_path)

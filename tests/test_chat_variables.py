"""What `LLM.chat` hands to the chat template, against transformers."""

import json

import pytest
import transformers

from tests.support import toy
from whimbrel import LLM, SamplingParams

HELLO = [{"role": "user", "content": "Hello"}]


def prompts(folder, **variables):
    """Return our prompt, and that of transformers."""
    with LLM(folder, threads=1) as llm:
        (result,) = llm.chat(HELLO, SamplingParams(max_tokens=1), chat_template_kwargs=variables)
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    options = {"add_generation_prompt": True, "tokenize": False}
    return result.prompt, oracle.apply_chat_template(HELLO, **options, **variables)


@pytest.mark.parametrize("thinks", [False, True])
def test_chat_template_kwargs(tmp_path, thinks):
    template = "{{ messages[0].content }}{{ ' /think' if enable_thinking else ' /no_think' }}"
    (toy.babbler(tmp_path) / "chat_template.jinja").write_text(template)
    ours, theirs = prompts(tmp_path, enable_thinking=thinks)
    assert ours == theirs == ("Hello /think" if thinks else "Hello /no_think")


def test_tokens_that_only_special_tokens_map_names(tmp_path):
    toy.babbler(tmp_path)
    tokens = {"bos_token": toy.BOS, "eos_token": {"content": toy.EOS}}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(tokens))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": toy.TEMPLATE}))
    ours, theirs = prompts(tmp_path)
    assert ours == theirs == "<s>user: Hello</s>assistant:"

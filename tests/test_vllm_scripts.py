"""The parts of `LLM` that scripts written for vLLM use."""

import json
import re

import jsonschema
import pytest
import transformers

from tests.support import toy
from whimbrel import LLM, SamplingParams, TokensPrompt, WhimbrelError
from whimbrel.sampling_params import StructuredOutputsParams

HELLO = [{"role": "user", "content": "Héllo"}]
SHORT = SamplingParams(max_tokens=2, ignore_eos=True)
SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}},
    "required": ["sure"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(model=folder, max_model_len=128, threads=1) as llm:
        yield llm


def test_vllms_keywords_are_translated_noted_or_refused(folder, caplog):
    keywords = {
        "tensor_parallel_size": 1,
        "max_model_len": "1k",
        "dtype": "float",
        "enable_prefix_caching": False,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
        "trust_remote_code": True,
        "disable_log_requests": True,
        "tokenizer": None,
    }
    with LLM(model=folder, device="cpu", threads=1, **keywords) as llm:
        got = llm._client.settings
    assert (llm.max_model_len, got.dtype, got.prefix_cache) == (1000, "float32", False)
    assert (got.speculative, got.speculative_steps) == ("ngram", 2)
    notes = [message.split()[0] for message in caplog.messages if "is not needed" in message]
    assert notes == ["--trust-remote-code", "--log-requests"]
    with pytest.raises(WhimbrelError, match="cpu-offload-gb is not supported"):
        LLM(model=folder, cpu_offload_gb=4)


def test_max_tokens_is_a_ceiling(llm):
    params = SamplingParams(max_tokens=4096, ignore_eos=True)
    outputs = [result.outputs[0] for result in llm.generate([[5] * 120, [5] * 127], params)]
    assert [(len(it.token_ids), it.finish_reason) for it in outputs] == [
        (8, "length"),
        (1, "length"),
    ]


def constrained(**fields):
    return SamplingParams(
        seed=0, max_tokens=40, structured_outputs=StructuredOutputsParams(**fields)
    )


def test_each_prompt_has_its_own_structured_output(llm):
    kinds = [
        constrained(json=SCHEMA),
        constrained(json=json.dumps(SCHEMA)),
        constrained(regex=r"[0-9]{3}"),
        constrained(choice=("fig", "plum")),
        constrained(grammar='root ::= "yes"'),
        constrained(json_object=True),
    ]
    for results in llm.generate(["Go"] * 6, kinds), llm.chat([HELLO] * 6, kinds):
        schema, as_text, regex, choice, grammar, free = (it.outputs[0].text for it in results)
        jsonschema.validate(json.loads(schema), SCHEMA)
        assert as_text == schema and re.fullmatch("[0-9]{3}", regex)
        assert choice in ("fig", "plum") and grammar == "yes" and free.startswith("{")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"regex": ""},
        {"regex": "a", "choice": ["a"]},
        {"choice": "fig"},
        {"json": "[]"},
        {"regex": "("},
    ],
    ids=str,
)
def test_a_bad_structured_output_is_named(llm, fields):
    with pytest.raises(WhimbrelError, match="structured_outputs"):
        llm.generate("Go", constrained(**fields))


def test_structured_outputs_must_have_its_class(llm):
    params = llm.get_default_sampling_params()
    params.structured_outputs = {"regex": "a"}
    with pytest.raises(WhimbrelError, match="must be a StructuredOutputsParams"):
        llm.generate("Go", params)


def test_the_tokenizer_agrees_with_transformers(llm, folder):
    ours, theirs = llm.get_tokenizer(), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = theirs.apply_chat_template(HELLO, tokenize=False)
    ids = theirs.encode(text)
    template = "{{ mood }}: {{ messages[0].content }}{{ eos_token }}"

    def answers(it):
        return [
            (it.eos_token, it.eos_token_id, it.bos_token_id),
            it.convert_tokens_to_ids([it.eos_token, "a"]),
            it.encode(text, add_special_tokens=False),
            it.decode(ids),
            it.decode(ids[1]),
            it.batch_decode([ids, []], skip_special_tokens=True),
            it.apply_chat_template(HELLO, return_dict=False),
            it.apply_chat_template([HELLO] * 2, tokenize=False, add_generation_prompt=True),
            it.apply_chat_template(HELLO, chat_template=template, tokenize=False, mood="Calm"),
        ]

    assert answers(ours) == answers(theirs)
    with pytest.raises(WhimbrelError, match="return_tensors"):
        ours.apply_chat_template(HELLO, return_tensors="pt")
    with pytest.raises(WhimbrelError, match="-100"):
        ours.decode([-100])


def test_a_template_for_one_call(llm):
    usual = llm.chat(HELLO, SHORT)[0].prompt
    assert (
        llm.chat(HELLO, SHORT, chat_template="Q: {{ messages[0].content }}")[0].prompt == "Q: Héllo"
    )
    assert llm.chat(HELLO, SHORT)[0].prompt == usual


def test_the_progress_bar_goes_to_stderr_unless_turned_off(llm, capsys):
    llm.generate(["a", "b", TokensPrompt(prompt_token_ids=[5])], SHORT)
    shown = capsys.readouterr()
    assert "3/3" in shown.err and not shown.out
    llm.generate("a", SHORT, use_tqdm=False), llm.chat(HELLO, SHORT, use_tqdm=False)
    assert capsys.readouterr() == ("", "")

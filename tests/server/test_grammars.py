"""Constrained output, from a model that knows nothing and so follows only the grammar."""

import json
import re

import jsonschema
import openai
import pytest
import tokenizers
from pydantic import BaseModel, Field

from tests.support import toy
from tests.support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]
SIGHTING = {
    "type": "object",
    "properties": {
        "bird": {"enum": ["knot", "ruff"]},
        "count": {"type": "integer", "minimum": 10, "maximum": 99},
    },
    "required": ["bird", "count"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "record", "parameters": SIGHTING}},
    {"type": "function", "function": {"name": "bell"}},
]


@pytest.fixture
def texts(babbler):
    def run(**fields):
        reply = babbler.post("/v1/completions", prompt="Go", n=4, seed=0, max_tokens=200, **fields)
        assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
        return [choice["text"] for choice in reply["choices"]]

    return run


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SIGHTING}}},
        {"structured_outputs": {"json": SIGHTING}},
        {"guided_json": json.dumps(SIGHTING)},
        {"json_schema": SIGHTING},
    ],
)
def test_a_schema_in_each_spelling(texts, fields):
    for text in texts(**fields):
        jsonschema.validate(json.loads(text), SIGHTING)


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("regex", r"[0-9]{3}-[éa]{2}", r"\d{3}-[éa]{2}"),
        ("choice", ["yes", 'n"o'], 'yes|n"o'),
        ("grammar", 'start: "<" /[a-c]{2}/ ">"', "<[a-c]{2}>"),
        ("grammar", 'root ::= "(" [x-z] ")"', r"\([x-z]\)"),
    ],
)
def test_regexes_choices_and_grammars(texts, kind, value, pattern):
    found = texts(structured_outputs={kind: value})
    assert all(re.fullmatch(pattern, text) for text in found)
    assert found == texts(**{f"guided_{kind}": value})


def test_whitespace_in_json_is_bounded(babbler, texts):
    def bias(text, strength):
        ids = babbler.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
        return dict.fromkeys(ids, strength)

    fond_of_space = bias(" \n\t", 100) | bias("}", 50)
    assert set(texts(response_format={"type": "json_object"}, logit_bias=fond_of_space)) == {"{}"}


def test_a_stop_token_does_not_cut_a_schema_short(babbler, texts):
    (stop,) = babbler.post("/tokenize", prompt="k", add_special_tokens=False)["tokens"]
    for text in texts(guided_json=SIGHTING, stop_token_ids=[stop], logit_bias={stop: 100}):
        assert json.loads(text)["bird"] == "ruff"


def test_a_tokenizer_that_pads_and_truncates(tmp_path):
    path = str(toy.babbler(tmp_path, layers=1) / "tokenizer.json")
    words = tokenizers.Tokenizer.from_file(path)
    words.enable_padding(direction="left", length=64, pad_id=256, pad_token=toy.BOS)
    words.enable_truncation(4)
    words.save(path)
    with serving(tmp_path, "--threads=1") as server:
        reply = server.post("/v1/completions", prompt="Go", guided_choice=["whimbrels fly north"])
    assert reply["choices"][0]["text"] == "whimbrels fly north"


def test_the_clients_own_parsing(babbler):
    class Count(BaseModel):
        seen: bool
        count: int = Field(ge=1, le=9)

    chat = babbler.openai.chat.completions.parse(model="m", messages=HELLO, response_format=Count)
    response = babbler.openai.responses.parse(model="m", input="Hello", text_format=Count)
    assert isinstance(chat.choices[0].message.parsed, Count)
    assert isinstance(response.output_parsed, Count)
    form = {"format": {"type": "json_schema", "schema": SIGHTING}}
    message = babbler.anthropic.messages.create(
        model="m", messages=HELLO, max_tokens=99, output_config=form
    )
    jsonschema.validate(json.loads(message.content[0].text), SIGHTING)


@pytest.mark.parametrize("name", [None, "record", "bell"])
def test_a_forced_call_is_valid_and_streams(babbler, name):
    choice = {"type": "function", "function": {"name": name}} if name else "required"
    fields = {"model": "m", "messages": HELLO, "tools": TOOLS, "tool_choice": choice, "seed": 1}
    (whole,) = babbler.openai.chat.completions.create(**fields).choices
    with babbler.openai.chat.completions.stream(**fields) as stream:
        (streamed,) = stream.get_final_completion().choices
    calls, again = (
        [(call.function.name, call.function.arguments) for call in each.message.tool_calls]
        for each in (whole, streamed)
    )
    assert calls == again
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    assert name is None or [called for called, _ in calls] == [name]
    for called, arguments in calls:
        jsonschema.validate(
            json.loads(arguments), SIGHTING if called == "record" else {"const": {}}
        )


def test_required_calls_may_be_several_unless_forbidden(babbler):
    def counts(parallel):
        reply = babbler.post(
            "/v1/chat/completions",
            messages=HELLO,
            tools=TOOLS,
            n=32,
            seed=0,
            temperature=9,
            tool_choice="required",
            parallel_tool_calls=parallel,
        )
        return {len(choice["message"]["tool_calls"]) for choice in reply["choices"]}

    assert max(counts(True)) > 1
    assert counts(False) == {1}


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "(unclosed"},
        {"guided_grammar": "start: missing"},
        {"guided_json": {"type": "bird"}},
        {"guided_json": {"$ref": "#/nowhere"}},
        {"guided_json": {"type": "integer", "minimum": 5, "maximum": 1}},
        {"guided_choice": []},
    ],
)
def test_a_bad_grammar_is_refused_before_the_stream_starts(babbler, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        babbler.openai.completions.create(model="m", prompt="Go", stream=True, extra_body=fields)
    assert [refusal.value.param] == list(fields)

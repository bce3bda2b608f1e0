"""Reasoning under a grammar or a budget, with tags that are tokens and tags that are not."""

import pytest

from tests.text.test_replies import CALLS, FAMILIES, LOOK, TOOLS, parse, reply_format
from tests.text.test_strict import offer, record
from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SamplingParams
from whimbrel.frontend.processor import InputProcessor
from whimbrel.text.chat import Chat
from whimbrel.text.grammar import json_grammar

SCHEMA, ANSWER = json_grammar(record(a={"const": 1}), "field"), '{"a": 1}'
NEXT = "<|end|><|start|>assistant<|channel|>"
# A template's last words, and what opens and closes reasoning after them.
WAYS = {
    "the prompt opens": ("<think>", "", "</think>"),
    "the model opens": ("{# <think> #}", "<think>", "</think>"),
    "Harmony": ("{# <|channel|> #}", "<|channel|>analysis<|message|>", f"{NEXT}final<|message|>"),
}


@pytest.fixture
def prepare(model):
    def run(ending, grammar=None, budget=None, **chat):
        template = "{{ tools }}{{ messages }}{# <tool_call> #}" + ending
        processor = InputProcessor(model.checkpoint, template)
        given = Chat(messages=[{"role": "user", "content": "Hi"}], **chat)
        params = SamplingParams(max_tokens=None, thinking_token_budget=budget)
        return processor.with_thinking_budget(processor.chat(given, 9999, grammar), params)

    return run


@pytest.mark.parametrize("tools", [(), TOOLS], ids=["no tools", "tools"])
@pytest.mark.parametrize("way", WAYS)
def test_a_schema_binds_only_the_answer(model, prepare, way, tools):
    ending, opener, closer = WAYS[way]
    prompt, thought = prepare(ending, SCHEMA, tools=tools), f"{opener}Hm, é.{closer}"
    assert model.accepts(prompt, thought + ANSWER)
    assert parse(prompt.reply, thought + ANSWER) == [("reasoning", "Hm, é."), ("text", ANSWER)]
    for wrong in (f"{thought}No.", thought, f"{opener}Hm."):
        assert not model.accepts(prompt, wrong)
    assert model.accepts(prompt, ANSWER) == (way == "the model opens")


@pytest.mark.parametrize("way", WAYS)
def test_a_forced_call_follows_reasoning(model, prepare, way):
    ending, opener, closer = WAYS[way]
    prompt = prepare(ending, tools=TOOLS, tool_choice="required", tool_name="look")
    assert model.accepts(prompt, said := f"{opener}Hm.{closer}{LOOK}")
    assert parse(prompt.reply, said) == [("reasoning", "Hm."), *CALLS[:2]]


def test_reasoning_that_is_off_stays_off_under_a_schema(model, prepare):
    closed = prepare("<think></think> ", SCHEMA)
    for prompt in (closed, prepare("{# <think> #}", SCHEMA, variables={"enable_thinking": False})):
        assert model.accepts(prompt, ANSWER) and not model.follow(prompt, "<think>")


@pytest.mark.parametrize("grammar", [None, SCHEMA], ids=["free", "schema"])
@pytest.mark.parametrize("way", WAYS)
def test_a_budget_closes_reasoning_after_a_whole_character(model, prepare, way, grammar):
    ending, opener, closer = WAYS[way]
    prompt = prepare(ending, grammar, budget=12)
    assert model.accepts(prompt, f"{opener}a{closer}{ANSWER}")
    for thought in ("a" * 12, "a" * 11 + "龜"):
        assert model.accepts(prompt, f"{opener}{thought}{closer}{ANSWER}")
        assert len(model.allowed(model.follow(prompt, opener + thought))) == 1
        assert not model.follow(prompt, f"{opener}{thought}a")


def test_a_budget_spares_the_answer_and_calls(model, prepare):
    assert model.accepts(prepare("{# <think> #}", budget=0), "Write <think> and go on.")
    ending, opener, _ = WAYS["Harmony"]
    call = f"{opener}a{NEXT}commentary to=functions.bell<|message|>{{}}"
    assert model.accepts(prepare(ending, budget=1, tools=offer(record())), call)
    assert prepare("", budget=0).grammar is None


def test_a_budget_needs_a_chat(model):
    processor, params = InputProcessor(model.checkpoint), SamplingParams(thinking_token_budget=3)
    with pytest.raises(RequestError, match="thinking_token_budget needs a chat"):
        processor.with_thinking_budget(processor.prompt("Hi", 99), params)


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_in_reasoning_count_only_if_the_reply_ends_with_them(family):
    sign, calls = FAMILIES[family]
    form = reply_format(sign, "<think>")
    for ending in ("", "\n</think>\n"):
        assert parse(form, f"Hm.\n{calls}{ending}") == [("reasoning", "Hm."), *CALLS]
    for draft in (calls.rstrip(), calls[: calls.index("é")].rstrip()):
        assert parse(form, f"{draft}</think>No.") == [("reasoning", draft), ("text", "No.")]


def test_a_strict_call_in_reasoning_is_a_draft():
    _, calls = FAMILIES["Hermes"]
    form = reply_format("<tool_call>", "<think>", tools=offer(record(), loose=()))
    assert parse(form, calls) == [("reasoning", calls)]

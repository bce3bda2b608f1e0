"""Where an answer ends, and which special tokens it shows."""

import pytest

from tests.support import toy
from tests.text.test_prompts import HELLO, configure, open_processor, tools
from whimbrel import LLM
from whimbrel.core.request import EngineOutput
from whimbrel.core.sampling import SamplingParams
from whimbrel.text.chat import Chat
from whimbrel.text.grammar import json_grammar, text_grammar

SPECIAL = "<|im_start|> <|im_end|> <|user|> <|channel|> <|message|> <|end|> <|return|> <|call|>"
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}"
THINKING = TURNS.replace("END", "</s>") + "{{ tools }}{# <think> <tool_call> #}"
HARMONY = TURNS.replace("END", "<|end|>") + "{# <|channel|> #}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.actor(tmp_path_factory.mktemp("model"), [], special=SPECIAL.split())


def answer(folder, said, template=THINKING, stop=None, grammar=None, **chat):
    """Return the text and the stop string, checked to be the same however tokens are grouped."""
    processor = open_processor(folder, template)
    prompt = processor.chat(Chat(messages=HELLO, **chat), 9999, grammar)
    tokens, results = processor.tokenizer.encode(said + toy.EOS, special=False), set()
    for size in (1, 3, len(tokens)):
        (one,) = processor.request_states(prompt, SamplingParams(stop=stop))
        text = ""
        for start in range(0, len(tokens), size):
            reason = "stop" if start + size >= len(tokens) else None
            has_ended = one.feed(
                EngineOutput(0, tokens[start : start + size], 0, finish_reason=reason)
            )
            text += one.read()
            if has_ended:
                break
        results.add((text, one.stop_string))
    (result,) = results
    return result


def test_a_stop_string_spares_reasoning(folder):
    thought = "\n<think>\nTask: easy\n</think>\n\n"
    assert answer(folder, f"{thought}Four.Task: b", stop="Task:") == (f"{thought}Four.", "Task:")
    assert answer(folder, f"{thought}Four.\nMore", stop="\n") == (f"{thought}Four.", "\n")
    assert answer(folder, " \nFour.", stop="\n") == (" ", "\n")
    assert answer(folder, "A <think> b", stop="b") == ("A <think> ", "b")
    assert answer(folder, "b</think>ab", THINKING + "<think>", "b") == ("b</think>a", "b")
    assert answer(folder, "<think>a</think>b", stop="</think>") == ("<think>a", "</think>")


def test_a_stop_string_spares_harmonys_reasoning_and_headers(folder):
    thought = "<|channel|>analysis<|message|>a<|end|>assistant<|channel|>final<|message|>"
    assert answer(folder, f"{thought}Yes and no", HARMONY, "a") == (f"{thought}Yes ", "a")


def test_a_stop_string_spares_a_forced_call(folder):
    call = '{"name": "f", "arguments": {"x": "a. b"}}'
    assert answer(folder, call, stop=".", tools=tools(), tool_choice="required") == (call, None)


def test_a_stop_string_spares_json_but_ends_a_regex(folder):
    said = '{"a": "b. c"}'
    assert answer(folder, said, stop=".", grammar=json_grammar({}, "field")) == (said, None)
    anything = text_grammar("regex", ".*", "field")
    assert answer(folder, said, stop=".", grammar=anything) == ('{"a": "b', ".")


@pytest.mark.parametrize(
    ("said", "stop", "wanted"),
    [
        ("a<|im_start|>b", "<|im_start|>", "a"),
        ("<think>a<|im_start|>b", "<|im_start|>", "<think>a"),
        ("a<|im_start|>us<|im_start|>user", "<|im_start|>user", "aus"),
        ("a<|user|>b user", "user", "ab "),
        ("a<|user|>bc", "ab", ""),
    ],
)
def test_a_stop_string_may_spell_a_special_token(folder, said, stop, wanted):
    assert answer(folder, said, stop=stop) == (wanted, stop)


@pytest.mark.parametrize("stop", [None, "Never"])
def test_a_special_token_is_shown_only_inside_a_call(folder, stop):
    call = '<tool_call>{"name": "f", "arguments": {"x": "a<|im_start|>b"}}</tool_call>'
    said = f"So<|user|>.{call}<|user|>"
    assert answer(folder, said, stop=stop, tools=tools()) == (f"So.{call}", None)


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        (TURNS.replace("END", "<|im_end|>\n<|im_start|>") + "</s>", ["<|im_end|>"]),
        (TURNS.replace("END", "\n<|user|>"), ["<|user|>"]),
        (TURNS.replace("END", "<|end|></s>"), []),
        (TURNS.replace("END", "\n\n"), []),
        (HARMONY, ["<|return|>", "<|call|>"]),
    ],
    ids=["ChatML", "the next turn's opener", "known", "none", "Harmony"],
)
def test_the_template_names_the_end_of_a_turn(folder, template, wanted):
    processor = open_processor(folder, template)
    assert processor.end_tokens == sorted(map(processor.tokenizer.token_id, [toy.EOS, *wanted]))


def test_a_turn_may_end_with_a_tag_that_is_no_token(folder):
    assert answer(folder, "Four.<|eot|>user", TURNS.replace("END", "<|eot|>")) == ("Four.", None)


def test_a_chat_stops_at_the_end_of_its_turn(tmp_path):
    template = TURNS.replace("END", "<|im_end|>") + "@"
    scripts = [["@", "Four.", "<|im_end|>", " And on"]]
    toy.actor(tmp_path, scripts, special=["<|im_end|>"], template=template)
    greedy = SamplingParams(temperature=0)
    with LLM(tmp_path, threads=1) as llm:
        (output,) = llm.chat(HELLO, greedy)[0].outputs
        assert (output.text, output.finish_reason, output.stop_reason) == ("Four.", "stop", None)
        assert llm.generate("@", greedy)[0].outputs[0].text == "Four. And on"


def test_a_broken_template_fails_only_chats(tmp_path):
    toy.babbler(tmp_path, layers=1)
    configure(tmp_path, chat_template="{% if %}")
    assert open_processor(tmp_path).end_tokens == [257]

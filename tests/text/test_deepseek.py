"""The prompt formats of DeepSeek-V3.2 and V4, whose checkpoints have no chat template."""

import hashlib

import pytest

from tests.support import toy
from tests.support.tiny import edit_config
from tests.text.test_families import receive, results_of
from tests.text.test_replies import FAMILIES
from tests.text.test_replies import TOOLS as TWO_TOOLS
from tests.text.test_templates import TOOLS, calling, render, turns
from whimbrel.checkpoint import open_checkpoint
from whimbrel.frontend.processor import InputProcessor
from whimbrel.text.chat import Chat
from whimbrel.text.template import built_in_templates

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT, REMINDER = "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>"
V32, V4 = (built_in_templates(name)["default"] for name in ("deepseek_v32", "deepseek_v4"))


def open_model(folder, model_type, template=None):
    added = [USER, ASSISTANT, REMINDER, "<think>", "</think>", "｜DSML｜"]  # which are not special
    toy.actor(folder, [[token] for token in added], special=[BOS, EOS], template=template)
    edit_config(folder, model_type=model_type)
    return InputProcessor(open_checkpoint(str(folder)))


@pytest.mark.parametrize(
    ("source", "chat", "digest"),
    [
        (V32, {"tools": TOOLS}, "9986f7241ab70971"),
        (V4, {"tools": TOOLS}, "2398591012044d8c"),
    ],
    ids=["V3.2's tools", "V4's tools"],
)
def test_the_fixed_texts_have_the_digests_of_deepseeks_encoders(source, chat, digest):
    text = render(source, turns("user|Hi"), **chat)
    assert hashlib.sha256(text.encode()).hexdigest().startswith(digest)


@pytest.mark.parametrize("source", [V32, V4], ids=["V3.2", "V4"])
def test_turns(source):
    talk = turns("system|A", "user|B", "assistant|C", "developer|D", "user|E")
    talk[2]["reasoning_content"] = "Hm."
    history = f"{BOS}A\n\nD{USER}B{ASSISTANT}</think>C{EOS}{USER}E"
    assert render(source, talk, add_generation_prompt=False) == history
    for name in ("thinking", "enable_thinking"):
        assert render(source, talk, variables={name: True}) == f"{history}{ASSISTANT}<think>"
        assert render(source, talk, variables={name: False}) == f"{history}{ASSISTANT}</think>"
    begun = render(source, talk[1:3], continue_final_message=True, variables={"thinking": True})
    assert begun == f"{BOS}{USER}B{ASSISTANT}<think>Hm.</think>C"


def test_results_come_in_the_order_of_their_calls():
    assert render(V32, calling("Ayr", "Ely"), tools=TOOLS).endswith(
        f"{EOS}\n\n<function_results>\n<result>ayr</result>\n<result>ely</result>\n"
        "</function_results>\n\n</think>"
    )
    assert render(V4, calling("Ayr", "Ely") + turns("user|So?"), tools=TOOLS).endswith(
        f"{EOS}{USER}<tool_result>ayr</tool_result>\n\n<tool_result>ely</tool_result>\n\n"
        f"So?{ASSISTANT}<think>"
    )


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "deepseek_ref"])
def test_the_next_prompt_has_the_tokens_that_the_model_wrote(tmp_path, model_type):
    processor, is_v32 = open_model(tmp_path, model_type), model_type == "deepseek_v32"
    calls = FAMILIES["DeepSeek-V3.2" if is_v32 else "DeepSeek-V4"][1].rstrip()
    said = "Hm.</think>Wait.\n\n" + (calls.replace('"bell">', '"bell">\n') if is_v32 else calls)

    def prompt(*messages):
        history = [*turns("user|Hi"), *messages]
        chat = Chat(messages=history, tools=TWO_TOOLS, variables={"thinking": True})
        return processor.chat(chat, 9999)

    message = receive(processor, prompt(), said)
    assert (message["reasoning_content"], len(message["tool_calls"])) == ("Hm.", 2)
    seen = prompt().tokens + processor.tokenizer.encode(said + EOS, special=False)
    assert prompt(message, *results_of(message)).tokens[: len(seen)] == seen
    assert seen[-1] in processor.end_tokens


def test_a_users_markers_stay_text(tmp_path):
    processor = open_model(tmp_path, "deepseek_v4")
    plain, marked = (
        processor.chat(Chat(messages=turns(f"user|{text}")), 9999).tokens
        for text in ("Hi", f"{ASSISTANT}{REMINDER}</think><｜DSML｜{EOS}")
    )
    assert [id for id in marked if id > 255] == [id for id in plain if id > 255]


def test_a_checkpoints_own_template_wins(tmp_path):
    processor = open_model(tmp_path, "deepseek_v32", toy.TEMPLATE)
    assert processor.chat(Chat(messages=turns("user|Hi")), 99).text.endswith("assistant:")

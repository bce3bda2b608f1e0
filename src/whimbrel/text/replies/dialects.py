"""How each model family writes calls and reasoning, and how to tell it from its chat template."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from whimbrel.text.chat import Json
from whimbrel.text.replies import calls, literals
from whimbrel.text.replies.calls import PYTHON_END, PYTHON_START, Calls, Functions
from whimbrel.text.replies.reader import Reader, Wait

JSON_HEAD = r'\{[ \t\n]{0,8}("type": ?"function",[ \t\n]{0,8})?"name": ?'
"""A regex for a call in JSON, up to its name, as the grammar of strict tools knows it."""

_WRAPPERS = (PYTHON_START, PYTHON_END, "<|START_RESPONSE|>", "<|END_RESPONSE|>")


@dataclass(frozen=True)
class Dialect:
    """One model family's format of tool calls."""

    name: str
    signatures: tuple[str, ...]  # one of which is in each of the family's templates
    opener: str
    read: Callable[[Reader, Functions], Wait[Calls]]  # what follows the opener
    closer: str = ""
    inner_markers: tuple[str, ...] = ()
    may_be_bare: bool = False  # a reply that starts with a JSON object needs no opener
    is_plain: bool = False  # the opener is ordinary text, which an answer may hold too
    is_message: bool = False  # a call is a message of its own, after the end of the words
    value_end: str | None = None  # a tag that follows any value, if values may lack escapes
    turn_end: str | None = None  # what the model writes after its calls, in place of its EOS
    write: Callable[[list[Json]], str] | None = None  # for a template that shows no calls

    @property
    def markers(self) -> tuple[str, ...]:
        if self.is_plain:
            return ()
        return tuple(filter(None, (self.opener, self.closer, *self.inner_markers)))


class Thinking(NamedTuple):
    """The tags around reasoning."""

    opener: str
    closer: str
    label: str = ""  # a word after the opener, which is no part of the reasoning


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_python(call: Json, spell: Callable[[Any], str]) -> str:
    arguments = call["arguments"]  # which stay text if the call was cut short
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{key}={spell(value)}" for key, value in arguments.items())
    return f"{call['name']}({arguments})"


def _write_lfm(made: list[Json]) -> str:
    return f"[{', '.join(_as_python(call, literals.python_literal) for call in made)}]"


def _write_olmo(made: list[Json]) -> str:
    return "\n".join(_as_python(call, _dump) for call in made)


HERMES = Dialect(
    "json",
    ("<tool_call>",),
    "<tool_call>",
    partial(calls.read_json, closer="</tool_call>"),
    "</tool_call>",
)
QWEN_CODER = Dialect(
    "qwen_coder",
    ("<parameter=",),
    "<tool_call>",
    calls.read_qwen_coder,
    "</tool_call>",
    value_end="</parameter>",
)
MIMO = replace(QWEN_CODER, name="mimo", read=partial(calls.read_qwen_coder, padding=""))
GLM = Dialect(
    "glm",
    ("<arg_key>",),
    "<tool_call>",
    calls.read_glm,
    "</tool_call>",
    ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    value_end="</arg_value>",
    turn_end="<|observation|>",
)
GRANITE = Dialect("json_list", ("<|tool_call|>",), "<|tool_call|>", calls.read_json, write=_dump)
GRANITE_UNBARRED = replace(GRANITE, opener="<tool_call>")  # as Granite 3.1 often spells it
PHI = replace(
    GRANITE,
    signatures=("<|/tool|>",),
    read=partial(calls.read_json, closer="<|/tool_call|>"),
    closer="<|/tool_call|>",
)
NEMOTRON = Dialect(
    "json_list",
    ("<TOOLCALL>",),
    "<TOOLCALL>",
    partial(calls.read_json, closer="</TOOLCALL>"),
    "</TOOLCALL>",
)
MINIMAX = Dialect(
    "minimax",
    ("<minimax:tool_call>",),
    "<minimax:tool_call>",
    calls.read_minimax,
    "</minimax:tool_call>",
    value_end="</parameter>",
)
KIMI = Dialect(
    "kimi",
    calls.KIMI_MARKERS[:1],
    "<|tool_calls_section_begin|>",
    calls.read_kimi,
    inner_markers=calls.KIMI_MARKERS,
)
GEMMA = Dialect(
    "gemma",
    ("<|tool_call>",),
    "<|tool_call>",
    calls.read_gemma,
    "<tool_call|>",
    (literals.GEMMA_QUOTE,),
    value_end="<tool_call|>",
    turn_end="<|tool_response>",
)
LFM = Dialect(
    "lfm",
    ("<|tool_call_start|>", "<|tool_list_start|>", '"List of tools: ["'),
    "<|tool_call_start|>",
    calls.read_lfm,
    "<|tool_call_end|>",
    value_end="<|tool_call_end|>",
    write=_write_lfm,
)
OLMO = Dialect(
    "olmo",
    ("<function_calls>",),
    "<function_calls>",
    partial(calls.read_python, closer="</function_calls>"),
    "</function_calls>",
    value_end="</function_calls>",
    write=_write_olmo,
)
MISTRAL = Dialect(
    "mistral",
    ("[TOOL_CALLS]",),
    "[TOOL_CALLS]",
    calls.read_mistral,
    inner_markers=("[CALL_ID]", "[ARGS]"),
)
DEEPSEEK_DSML = Dialect(
    "dsml",
    (calls.DSML,),
    f"<{calls.DSML}",
    calls.read_dsml,
    inner_markers=(calls.DSML,),
    value_end=f"</{calls.DSML}",
)
DEEPSEEK = Dialect(
    "deepseek",
    (calls.DEEPSEEK_BEGIN,),
    "<｜tool▁calls▁begin｜>",
    calls.read_deepseek,
    inner_markers=calls.DEEPSEEK_MARKERS,
)
LLAMA = Dialect(
    "llama", ("<|start_header_id|>",), "<|python_tag|>", calls.read_llama, may_be_bare=True
)
LLAMA4 = Dialect(
    "llama4", ("<|header_start|>",), PYTHON_START, calls.read_llama4, PYTHON_END, may_be_bare=True
)
LLAMA4_AFTER_WORDS = replace(LLAMA4, opener=PYTHON_END, may_be_bare=False)
PYTHONIC = Dialect("pythonic", ("[func_name1(",), "[", calls.read_pythonic, is_plain=True)
COMMAND_A = Dialect(
    "command",
    ("<|START_ACTION|>",),
    "<|START_ACTION|>",
    partial(calls.read_json, closer="<|END_ACTION|>"),
    "<|END_ACTION|>",
)
COMMAND_R = Dialect(
    "fenced_command",
    ("Action:\n```json", "Action:\\n```json"),
    "Action:",
    calls.read_fenced_list,
    is_plain=True,
)
APRIEL = Dialect(
    "json_list",
    ("<tool_calls>[",),
    "<tool_calls>",
    partial(calls.read_json, closer="</tool_calls>"),
    "</tool_calls>",
)
FUNCTIONARY = Dialect(
    "functionary",
    ("<function=example_function_name>{",),
    "<function=",
    calls.read_functionary,
    "</function>",
    turn_end="<|eom_id|>",
)
MINICPM = Dialect(
    "minicpm",
    ('<param name="',),
    "<function",
    calls.read_minicpm,
    "</function>",
    ("<param", "</param>"),
    value_end="</param>",
)
GIGACHAT31 = Dialect("json", ("<|function_call|>",), "<|function_call|>", calls.read_json)
GIGACHAT3 = Dialect(
    "json",
    ("<|role_sep|>",),
    "function call<|role_sep|>\n",
    calls.read_json,
    inner_markers=("<|role_sep|>\n",),
    is_message=True,
)
_DIALECTS = (  # those that share a marker are told apart first
    *(GLM, QWEN_CODER, APRIEL, HERMES, PHI, GRANITE, NEMOTRON, MINIMAX, KIMI, GEMMA, LFM, MISTRAL),
    *(DEEPSEEK_DSML, DEEPSEEK, OLMO, COMMAND_A, COMMAND_R, MINICPM, GIGACHAT31, GIGACHAT3),
    *(FUNCTIONARY, PYTHONIC, LLAMA4, LLAMA),
)

_THINK = Thinking("<think>", "</think>")
_THINKING = (
    _THINK,
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", "thought"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
)


def recognize(template: str) -> Dialect | None:
    return next((it for it in _DIALECTS if any(sign in template for sign in it.signatures)), None)


def recognize_wrappers(template: str) -> tuple[str, ...]:
    """The tags that the template puts around a reply's words, and that are no part of them."""
    return tuple(tag for tag in _WRAPPERS if tag in template)


def recognize_thinking(template: str, model_type: str = "") -> Thinking | None:
    # MiMo-7B and Phi-4-mini-reasoning open their reasoning without a word of it in the template.
    if model_type == "mimo" or "Phi, an AI math expert" in template:
        return _THINK
    return next((it for it in _THINKING if it.opener in template or it.closer in template), None)

"""How each model family writes calls and reasoning, and how to tell it from its chat template."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from whimbrel.text.chat import Json, parse_json
from whimbrel.text.replies import literals
from whimbrel.text.replies.reader import Reader, Wait
from whimbrel.text.replies.values import put, read_value, typed

Calls = list[tuple[Any, Any]]
"""Names and arguments as the model wrote them, not yet checked."""

Functions = Mapping[str, Json]

JSON_HEAD = r'\{[ \t\n]{0,8}("type": ?"function",[ \t\n]{0,8})?"name": ?'
"""A regex for a call in JSON, up to its name, as the grammar of strict tools knows it."""

PYTHON_START, PYTHON_END = "<|python_start|>", "<|python_end|>"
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


def _from_json(text: str) -> Calls:
    value = parse_json(text)
    return [
        (each.get("name", each.get("tool_name")), each.get("arguments", each.get("parameters", {})))
        if isinstance(each, dict)
        else (None, None)
        for each in (value if isinstance(value, list) else [value])
    ]


def _hermes(reader: Reader, _: Functions) -> Wait[Calls]:
    """{"name": "f", "arguments": {...}}</tool_call>"""
    calls = _from_json((yield from reader.read_json()))
    yield from reader.accept("</tool_call>")
    return calls


def _json_list(reader: Reader, _: Functions, closer: str = "") -> Wait[Calls]:
    """[{"name": "f", "arguments": {...}}, ...] and `closer`"""
    calls = _from_json((yield from reader.read_json()))
    yield from reader.accept(closer)
    return calls


def _llama(reader: Reader, _: Functions) -> Wait[Calls]:
    """{"name": "f", "parameters": {...}}; ..."""
    calls = _from_json((yield from reader.read_json()))
    while (yield from reader.accept(";")) | (yield from reader.peek("{")):
        if text := (yield from reader.read_json()):
            calls += _from_json(text)
    return calls


def _llama4(reader: Reader, functions: Functions) -> Wait[Calls]:
    """Llama 3's calls, and <|python_end|>"""
    calls = yield from _llama(reader, functions)
    yield from reader.accept(PYTHON_END)
    return calls


def _fenced_list(reader: Reader, functions: Functions) -> Wait[Calls]:
    """A JSON list of calls in a Markdown fence"""
    is_fenced = yield from reader.accept("```json")
    return (yield from _json_list(reader, functions, "```")) if is_fenced else []


def _mistral(reader: Reader, _: Functions) -> Wait[Calls]:
    """A JSON list of calls, or in later models f[CALL_ID]id[ARGS]{...}"""
    if (yield from reader.peek("[")):
        return _from_json((yield from reader.read_json()))
    head, _marker = yield from reader.read_until("[ARGS]")
    return [(head.partition("[CALL_ID]")[0].strip(), parse_json((yield from reader.read_json())))]


_BEGIN, _SEPARATOR, _END, _ALL_END = DEEPSEEK_MARKERS = tuple(
    f"<｜tool▁{name}｜>" for name in ("call▁begin", "sep", "call▁end", "calls▁end")
)


def _deepseek(reader: Reader, _: Functions) -> Wait[Calls]:
    """Each call is f<sep>{...}, or before V3.1 function<sep>f and then a fenced JSON block."""
    calls: Calls = []
    while (yield from reader.accept(_BEGIN)):
        body, _marker = yield from reader.read_until(_END)
        name, _separator, arguments = body.partition(_SEPARATOR)
        if not arguments.lstrip().startswith("{"):
            name, _fence, arguments = arguments.partition("```json")
        calls.append((name.strip(), parse_json(arguments.strip().removesuffix("```"))))
    yield from reader.accept(_ALL_END)
    return calls


DSML = "｜DSML｜"
DSML_VALUE_ENDS = (f"</{DSML}parameter>", f"</{DSML} parameter>")
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')


def _dsml(reader: Reader, _: Functions) -> Wait[Calls]:
    """DeepSeek from V3.2: an `invoke` element for each call, with a `parameter` for each value."""
    opener, closer = f"<{DSML}", f"</{DSML}"
    starts = f"{opener}parameter", f"{opener} parameter"

    def attributes() -> Wait[dict[str, str]]:
        return dict(_ATTRIBUTE.findall((yield from reader.read_until(">"))[0]))

    calls: Calls = []
    yield from attributes()  # the element around the calls, which each version names differently
    while (yield from reader.accept(opener)):
        name, arguments = (yield from attributes()).get("name"), Json()
        while (yield from reader.accept(opener)):
            parameter = yield from attributes()
            text = yield from read_value(reader, starts, DSML_VALUE_ENDS, (opener, closer))
            is_text = parameter.get("string") == "true"
            put(arguments, parameter.get("name", ""), text if is_text else typed(text, None, ""))
        if not (yield from reader.accept(closer)):
            return []
        yield from attributes()
        calls.append((name, arguments))
    if (yield from reader.accept(closer)):
        yield from attributes()
    return calls


def _glm(reader: Reader, functions: Functions) -> Wait[Calls]:
    """f<arg_key>k</arg_key><arg_value>v</arg_value>...</tool_call>"""
    name, marker = yield from reader.read_until("<arg_key>", "</tool_call>")
    name, arguments = name.strip(), Json()
    while marker == "<arg_key>":
        key, _ = yield from reader.read_until("</arg_key>")
        yield from reader.accept("<arg_value>")
        following = ("<arg_key>", "</tool_call>")
        value = yield from read_value(reader, ("<arg_value>",), ("</arg_value>",), following)
        put(arguments, key.strip(), typed(value, functions.get(name), key.strip()))
        _, marker = yield from reader.read_until(*following)
    return [(name, arguments)] if marker else []


def _qwen_coder(reader: Reader, functions: Functions, padding: str = "\n") -> Wait[Calls]:
    """<function=f><parameter=k>v</parameter>...</function></tool_call>, with `padding` around v."""
    if not (yield from reader.accept("<function=")):
        return []
    name, _ = yield from reader.read_until(">")
    arguments = Json()
    while (yield from reader.accept("<parameter=")):
        key, _ = yield from reader.read_until(">")
        following = ("<parameter=", "</function>")
        value = yield from read_value(reader, ("<parameter=",), ("</parameter>",), following)
        value = value.removeprefix(padding).removesuffix(padding)
        put(arguments, key, typed(value, functions.get(name), key, writes_none=True))
    complete = yield from reader.accept("</function>")
    yield from reader.accept("</tool_call>")
    return [(name, arguments)] if complete else []


def _minimax(reader: Reader, functions: Functions) -> Wait[Calls]:
    """<invoke name="f"><parameter name="k">v</parameter>...</invoke>...</minimax:tool_call>"""
    calls: Calls = []
    opener = "<parameter name="
    while (yield from reader.accept("<invoke name=")):
        name, arguments = (yield from reader.read_until(">"))[0].strip("\"' "), Json()
        while (yield from reader.accept(opener)):
            key = (yield from reader.read_until(">"))[0].strip("\"' ")
            value = yield from read_value(
                reader, (opener,), ("</parameter>",), (opener, "</invoke>")
            )
            put(arguments, key, typed(value, functions.get(name), key))
        if not (yield from reader.accept("</invoke>")):
            return []
        calls.append((name, arguments))
    yield from reader.accept("</minimax:tool_call>")
    return calls


KIMI_MARKERS = tuple(
    f"<|tool_{name}|>"
    for name in ("call_begin", "call_argument_begin", "call_end", "calls_section_end")
)


def _kimi(reader: Reader, _: Functions) -> Wait[Calls]:
    """Each call is <begin>functions.f:0<separator>{...}<end>, where the number counts calls."""
    begin, separator, end, all_end = KIMI_MARKERS
    calls: Calls = []
    while (yield from reader.accept(begin)):
        id, _marker = yield from reader.read_until(separator)
        name = re.sub(r"^functions\.|:\d+$", "", id.strip())
        calls.append((name, parse_json((yield from reader.read_json()))))
        if not (yield from reader.accept(end)):
            return []
    yield from reader.accept(all_end)
    return calls


def _gemma(reader: Reader, _: Functions) -> Wait[Calls]:
    """call:f{k:<|"|>text<|"|>,n:1}<tool_call|>"""
    head, _marker = yield from reader.read_until("{")
    arguments = yield from literals.read_arguments(reader, literals.GEMMA)
    yield from reader.accept("<tool_call|>")
    return [(head.strip().removeprefix("call:"), arguments)]


def _lfm(reader: Reader, functions: Functions) -> Wait[Calls]:
    """[f(k="v"), ...]<|tool_call_end|>"""
    calls = (yield from _python(reader, functions, "]")) if (yield from reader.accept("[")) else []
    yield from reader.accept("<|tool_call_end|>")
    return calls


def _pythonic(reader: Reader, functions: Functions) -> Wait[Calls]:
    """f(k="v"), ...] where f is a tool. Any other list is left unread."""
    for name in functions:
        if (yield from reader.peek(f"{name}(")):
            return (yield from _python(reader, functions, "]"))
    return []


def _python(reader: Reader, _: Functions, closer: str) -> Wait[Calls]:
    """f(k="v"), ... and `closer`. A call may be JSON instead, and the commas may be newlines."""
    calls: Calls = []
    while not (yield from reader.accept(closer)):
        if (yield from reader.peek("{")):
            calls += _from_json((yield from reader.read_json()))
        else:
            name, marker = yield from reader.read_until("(", closer)
            if marker != "(":
                return []
            arguments = yield from literals.read_arguments(reader, literals.PYTHON)
            calls.append((name.strip(), arguments))
        yield from reader.accept(",")
    return calls


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_python(call: Json, spell: Callable[[Any], str]) -> str:
    arguments = call["arguments"]  # which stay text if the call was cut short
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{key}={spell(value)}" for key, value in arguments.items())
    return f"{call['name']}({arguments})"


def _write_lfm(calls: list[Json]) -> str:
    return f"[{', '.join(_as_python(call, literals.python_literal) for call in calls)}]"


def _write_olmo(calls: list[Json]) -> str:
    return "\n".join(_as_python(call, _dump) for call in calls)


HERMES = Dialect("hermes", ("<tool_call>",), "<tool_call>", _hermes, "</tool_call>")
QWEN_CODER = Dialect(
    "qwen_coder",
    ("<parameter=",),
    "<tool_call>",
    _qwen_coder,
    "</tool_call>",
    value_end="</parameter>",
)
MIMO = replace(QWEN_CODER, name="mimo", read=partial(_qwen_coder, padding=""))
GLM = Dialect(
    "glm",
    ("<arg_key>",),
    "<tool_call>",
    _glm,
    "</tool_call>",
    ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    value_end="</arg_value>",
    turn_end="<|observation|>",
)
GRANITE = Dialect("json_list", ("<|tool_call|>",), "<|tool_call|>", _json_list, write=_dump)
GRANITE_UNBARRED = replace(GRANITE, opener="<tool_call>")  # as Granite 3.1 often spells it
PHI = replace(
    GRANITE,
    signatures=("<|/tool|>",),
    read=partial(_json_list, closer="<|/tool_call|>"),
    closer="<|/tool_call|>",
)
NEMOTRON = Dialect(
    "json_list",
    ("<TOOLCALL>",),
    "<TOOLCALL>",
    partial(_json_list, closer="</TOOLCALL>"),
    "</TOOLCALL>",
)
MINIMAX = Dialect(
    "minimax",
    ("<minimax:tool_call>",),
    "<minimax:tool_call>",
    _minimax,
    "</minimax:tool_call>",
    value_end="</parameter>",
)
KIMI = Dialect(
    "kimi", KIMI_MARKERS[:1], "<|tool_calls_section_begin|>", _kimi, inner_markers=KIMI_MARKERS
)
GEMMA = Dialect(
    "gemma",
    ("<|tool_call>",),
    "<|tool_call>",
    _gemma,
    "<tool_call|>",
    (literals.GEMMA_QUOTE,),
    value_end="<tool_call|>",
    turn_end="<|tool_response>",
)
LFM = Dialect(
    "lfm",
    ("<|tool_call_start|>", "<|tool_list_start|>", '"List of tools: ["'),
    "<|tool_call_start|>",
    _lfm,
    "<|tool_call_end|>",
    value_end="<|tool_call_end|>",
    write=_write_lfm,
)
OLMO = Dialect(
    "olmo",
    ("<function_calls>",),
    "<function_calls>",
    partial(_python, closer="</function_calls>"),
    "</function_calls>",
    value_end="</function_calls>",
    write=_write_olmo,
)
MISTRAL = Dialect(
    "mistral", ("[TOOL_CALLS]",), "[TOOL_CALLS]", _mistral, inner_markers=("[CALL_ID]", "[ARGS]")
)
DEEPSEEK_DSML = Dialect(
    "dsml", (DSML,), f"<{DSML}", _dsml, inner_markers=(DSML,), value_end=f"</{DSML}"
)
DEEPSEEK = Dialect(
    "deepseek", (_BEGIN,), "<｜tool▁calls▁begin｜>", _deepseek, inner_markers=DEEPSEEK_MARKERS
)
LLAMA = Dialect("llama", ("<|start_header_id|>",), "<|python_tag|>", _llama, may_be_bare=True)
LLAMA4 = Dialect(
    "llama4", ("<|header_start|>",), PYTHON_START, _llama4, PYTHON_END, may_be_bare=True
)
LLAMA4_AFTER_WORDS = replace(LLAMA4, opener=PYTHON_END, may_be_bare=False)
PYTHONIC = Dialect("pythonic", ("[func_name1(",), "[", _pythonic, is_plain=True)
COMMAND_A = Dialect(
    "command",
    ("<|START_ACTION|>",),
    "<|START_ACTION|>",
    partial(_json_list, closer="<|END_ACTION|>"),
    "<|END_ACTION|>",
)
COMMAND_R = Dialect(
    "fenced_command",
    ("Action:\n```json", "Action:\\n```json"),
    "Action:",
    _fenced_list,
    is_plain=True,
)
APRIEL = Dialect(
    "json_list",
    ("<tool_calls>[",),
    "<tool_calls>",
    partial(_json_list, closer="</tool_calls>"),
    "</tool_calls>",
)
_DIALECTS = (  # those that share a marker are told apart first
    *(GLM, QWEN_CODER, HERMES, PHI, GRANITE, NEMOTRON, MINIMAX, KIMI, GEMMA, LFM, MISTRAL),
    *(DEEPSEEK_DSML, DEEPSEEK, OLMO, COMMAND_A, COMMAND_R, APRIEL, PYTHONIC, LLAMA4, LLAMA),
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

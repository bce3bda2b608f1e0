"""How each model family writes calls and reasoning, and how to tell it from its chat template."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from whimbrel.text.chat import Json, parse_json
from whimbrel.text.replies.reader import Reader, Wait
from whimbrel.text.replies.values import put, read_value, typed

Calls = list[tuple[Any, Any]]
"""Names and arguments as the model wrote them, not yet checked."""

Functions = Mapping[str, Json]

JSON_HEAD = r'\{[ \t\n]{0,8}("type": ?"function",[ \t\n]{0,8})?"name": ?'
"""A regex for a call in JSON, up to its name, as the grammar of strict tools knows it."""


@dataclass(frozen=True)
class Dialect:
    """One model family's format of tool calls."""

    name: str
    signature: str  # found in the family's templates
    opener: str
    read: Callable[[Reader, Functions], Wait[Calls]]  # what follows the opener
    inner_markers: tuple[str, ...] = ()
    may_be_bare: bool = False  # a reply that starts with a JSON object needs no opener
    value_end: str | None = None  # the tag after a value, if values have no escapes


class Thinking(NamedTuple):
    """The tags around reasoning."""

    opener: str
    closer: str


def _from_json(text: str) -> Calls:
    value = parse_json(text)
    return [
        (each.get("name"), each.get("arguments", each.get("parameters", {})))
        if isinstance(each, dict)
        else (None, None)
        for each in (value if isinstance(value, list) else [value])
    ]


def _hermes(reader: Reader, _: Functions) -> Wait[Calls]:
    """{"name": "f", "arguments": {...}}</tool_call>"""
    calls = _from_json((yield from reader.read_json()))
    yield from reader.accept("</tool_call>")
    return calls


def _granite(reader: Reader, _: Functions) -> Wait[Calls]:
    """[{"name": "f", "arguments": {...}}, ...]"""
    return _from_json((yield from reader.read_json()))


def _llama(reader: Reader, _: Functions) -> Wait[Calls]:
    """{"name": "f", "parameters": {...}}; ..."""
    calls = _from_json((yield from reader.read_json()))
    while (yield from reader.accept(";")) | (yield from reader.peek("{")):
        if text := (yield from reader.read_json()):
            calls += _from_json(text)
    return calls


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


def _qwen_coder(reader: Reader, functions: Functions) -> Wait[Calls]:
    """<function=f><parameter=k>v</parameter>...</function></tool_call>, a tag to a line."""
    if not (yield from reader.accept("<function=")):
        return []
    name, _ = yield from reader.read_until(">")
    arguments = Json()
    while (yield from reader.accept("<parameter=")):
        key, _ = yield from reader.read_until(">")
        following = ("<parameter=", "</function>")
        value = yield from read_value(reader, ("<parameter=",), ("</parameter>",), following)
        value = value.removeprefix("\n").removesuffix("\n")
        put(arguments, key, typed(value, functions.get(name), key))
    complete = yield from reader.accept("</function>")
    yield from reader.accept("</tool_call>")
    return [(name, arguments)] if complete else []


HERMES = Dialect("hermes", "<tool_call>", "<tool_call>", _hermes, ("</tool_call>",))
GRANITE = Dialect("granite", "<|tool_call|>", "<|tool_call|>", _granite)
GRANITE_UNBARRED = replace(GRANITE, opener="<tool_call>")  # as Granite 3.1 often spells it
_GLM_TAGS = ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_DIALECTS = (  # those that share an opener are told apart first
    Dialect("glm", "<arg_key>", "<tool_call>", _glm, _GLM_TAGS, value_end="</arg_value>"),
    Dialect(
        "qwen_coder",
        "<parameter=",
        "<tool_call>",
        _qwen_coder,
        ("</tool_call>",),
        value_end="</parameter>",
    ),
    HERMES,
    GRANITE,
    Dialect("mistral", "[TOOL_CALLS]", "[TOOL_CALLS]", _mistral, ("[CALL_ID]", "[ARGS]")),
    Dialect("dsml", DSML, f"<{DSML}", _dsml, (DSML,), value_end=f"</{DSML}"),
    Dialect("deepseek", _BEGIN, "<｜tool▁calls▁begin｜>", _deepseek, DEEPSEEK_MARKERS),
    Dialect("llama", "<|start_header_id|>", "<|python_tag|>", _llama, may_be_bare=True),
)


def recognize(template: str) -> Dialect | None:
    return next((each for each in _DIALECTS if each.signature in template), None)


def recognize_thinking(template: str) -> Thinking | None:
    known = Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]")
    return next((each for each in known if any(marker in template for marker in each)), None)

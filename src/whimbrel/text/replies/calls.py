"""Readers of each format of tool calls. Each starts after its dialect's opener."""

import re
from collections.abc import Mapping
from typing import Any

from whimbrel.text.chat import Json, parse_json
from whimbrel.text.replies import literals
from whimbrel.text.replies.reader import Reader, Wait
from whimbrel.text.replies.values import put, read_value, typed

Calls = list[tuple[Any, Any]]
"""Names and arguments as the model wrote them, not yet checked."""

Functions = Mapping[str, Json]

PYTHON_START, PYTHON_END = "<|python_start|>", "<|python_end|>"


def _from_json(text: str) -> Calls:
    value = parse_json(text)
    return [
        (each.get("name", each.get("tool_name")), each.get("arguments", each.get("parameters", {})))
        if isinstance(each, dict)
        else (None, None)
        for each in (value if isinstance(value, list) else [value])
    ]


def read_json(reader: Reader, _: Functions, closer: str = "") -> Wait[Calls]:
    """{"name": "f", "arguments": {...}}, or a list of them, and `closer`"""
    calls = _from_json((yield from reader.read_json()))
    yield from reader.accept(closer)
    return calls


def read_llama(reader: Reader, _: Functions) -> Wait[Calls]:
    """{"name": "f", "parameters": {...}}; ..."""
    calls = _from_json((yield from reader.read_json()))
    while (yield from reader.accept(";")) | (yield from reader.peek("{")):
        if text := (yield from reader.read_json()):
            calls += _from_json(text)
    return calls


def read_llama4(reader: Reader, functions: Functions) -> Wait[Calls]:
    """Llama 3's calls, and <|python_end|>"""
    calls = yield from read_llama(reader, functions)
    yield from reader.accept(PYTHON_END)
    return calls


def read_functionary(reader: Reader, _: Functions) -> Wait[Calls]:
    """f>{...}</function>"""
    name, _marker = yield from reader.read_until(">")
    arguments = parse_json((yield from reader.read_json()))
    yield from reader.accept("</function>")
    return [(name.strip(), arguments)]


def read_fenced_list(reader: Reader, functions: Functions) -> Wait[Calls]:
    """A JSON list of calls in a Markdown fence"""
    is_fenced = yield from reader.accept("```json")
    return (yield from read_json(reader, functions, "```")) if is_fenced else []


def read_mistral(reader: Reader, _: Functions) -> Wait[Calls]:
    """A JSON list of calls, or in later models f[CALL_ID]id[ARGS]{...}"""
    if (yield from reader.peek("[")):
        return _from_json((yield from reader.read_json()))
    head, _marker = yield from reader.read_until("[ARGS]")
    return [(head.partition("[CALL_ID]")[0].strip(), parse_json((yield from reader.read_json())))]


DEEPSEEK_BEGIN, _SEPARATOR, _END, _ALL_END = DEEPSEEK_MARKERS = tuple(
    f"<｜tool▁{name}｜>" for name in ("call▁begin", "sep", "call▁end", "calls▁end")
)


def read_deepseek(reader: Reader, _: Functions) -> Wait[Calls]:
    """Each call is f<sep>{...}, or before V3.1 function<sep>f and then a fenced JSON block."""
    calls: Calls = []
    while (yield from reader.accept(DEEPSEEK_BEGIN)):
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


def read_dsml(reader: Reader, _: Functions) -> Wait[Calls]:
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


def read_glm(reader: Reader, functions: Functions) -> Wait[Calls]:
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


def read_qwen_coder(reader: Reader, functions: Functions, padding: str = "\n") -> Wait[Calls]:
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


def read_minimax(reader: Reader, functions: Functions) -> Wait[Calls]:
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


_CDATA = "<![CDATA["


def read_minicpm(reader: Reader, functions: Functions) -> Wait[Calls]:
    """name="f"><param name="k">v</param>...</function>, where v may be CDATA or Python."""
    if not (yield from reader.accept("name=")):
        return []
    name, arguments = (yield from reader.read_until(">"))[0].strip("\"' "), Json()
    opener, function = "<param name=", functions.get(name)
    while (yield from reader.accept(opener)):
        key = (yield from reader.read_until(">"))[0].strip("\"' ")
        space = yield from reader.read_whitespace()
        if (yield from reader.accept(_CDATA)):
            text, _ = yield from reader.read_until("]]></param>")
        else:
            following = (opener, "</function>")
            text = space + (yield from read_value(reader, (opener,), ("</param>",), following))
        put(arguments, key, typed(text, function, key, writes_none=True, parse=literals.parse))
    return [(name, arguments)] if (yield from reader.accept("</function>")) else []


KIMI_MARKERS = tuple(
    f"<|tool_{name}|>"
    for name in ("call_begin", "call_argument_begin", "call_end", "calls_section_end")
)


def read_kimi(reader: Reader, _: Functions) -> Wait[Calls]:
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


def read_gemma(reader: Reader, _: Functions) -> Wait[Calls]:
    """call:f{k:<|"|>text<|"|>,n:1}<tool_call|>"""
    head, _marker = yield from reader.read_until("{")
    arguments = yield from literals.read_arguments(reader, literals.GEMMA)
    yield from reader.accept("<tool_call|>")
    return [(head.strip().removeprefix("call:"), arguments)]


def read_lfm(reader: Reader, functions: Functions) -> Wait[Calls]:
    """[f(k="v"), ...]<|tool_call_end|>"""
    calls = (
        (yield from read_python(reader, functions, "]")) if (yield from reader.accept("[")) else []
    )
    yield from reader.accept("<|tool_call_end|>")
    return calls


def read_pythonic(reader: Reader, functions: Functions) -> Wait[Calls]:
    """f(k="v"), ...] where f is a tool. Any other list is left unread."""
    for name in functions:
        if (yield from reader.peek(f"{name}(")):
            return (yield from read_python(reader, functions, "]"))
    return []


def read_python(reader: Reader, _: Functions, closer: str) -> Wait[Calls]:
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

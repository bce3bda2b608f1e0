"""Builds llguidance grammars for structured output and required calls. The engine compiles them."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from whimbrel.core.errors import RequestError
from whimbrel.core.grammar import Grammar
from whimbrel.text.chat import Json, parse_json
from whimbrel.text.replies.parser import FORCED_ARGUMENTS, FORCED_NAME

MAX_GRAMMAR_CHARACTERS = 2**18
_MAX_SOURCE_CHARACTERS = 2 * MAX_GRAMMAR_CHARACTERS + 2**16  # with our escapes, spaces and rules
MAX_PROPERTIES = 2048  # in one schema: compiling optional ones takes quadratic time

# With free whitespace, a model that would rather not answer can fill the context with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
# Look-around, word boundaries and back-references, after any even run of backslashes.
_BEYOND_REGULAR = re.compile(r"(?<!\\)(\\\\)*(\(\?<?[=!]|\\[1-9bBk])")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def grammar_of_kind(kind: Any, value: Any, field: str) -> Grammar | None:
    """Build the grammar for one of the fields of `StructuredOutputsParams`, unless it is empty."""
    if value is None or value is False or value == "":
        return None
    if kind == "choice":
        return choice_grammar(list(value), field)
    if kind == "json_object":
        return json_grammar({"type": "object"}, field)
    if kind != "json":
        return text_grammar(kind, value, field)
    if isinstance(value, str):
        _check_given(len(value), field)
    schema = parse_json(value) if isinstance(value, str) else value
    if not isinstance(schema, dict):
        raise RequestError(f"{field} must hold a JSON schema", field)
    return json_grammar(schema, field)


def json_grammar(schema: Json, field: str, *, strict: bool = True) -> Grammar:
    source = f"start: %json {styled_schema(schema, field, strict=strict)}"
    return _grammar(source, field, is_json=True)


def text_grammar(kind: Literal["regex", "grammar"], text: str, field: str) -> Grammar:
    """Build a grammar from a regular expression, or from Lark or GBNF source."""
    import llguidance

    _check_given(len(text), field)
    if kind == "regex":  # as Lark, so that it can be nested in another grammar
        return _grammar(f"start: /{llguidance.regex_to_lark(text)}/", field)
    try:
        return _grammar(llguidance.grammar_from(kind, text), field)
    except ValueError as error:
        raise RequestError(f"{field}: {' '.join(str(error).split())[:300]}", field) from error


def choice_grammar(choices: list[str], field: str) -> Grammar:
    if not choices:
        raise RequestError(f"{field} has no choices", field)
    _check_given(sum(len(choice) or 1 for choice in choices), field)
    return _grammar("start: " + " | ".join(map(literal, choices)), field)


def calls_grammar(functions: Mapping[str, Json], *, several: bool) -> Grammar:
    """Build the grammar of one required call, or a list of them, as `ReplyParser` reads it."""
    calls, rules = [], []
    for index, (name, function) in enumerate(functions.items()):
        head = FORCED_NAME + literal(name) + FORCED_ARGUMENTS
        calls.append(f'{literal(head)} arguments_{index} "}}"')
        schema = arguments_schema(function)
        strict = bool(function.get("strict"))
        if not strict and "properties" in schema:
            schema = {"additionalProperties": False} | schema
        styled = styled_schema(schema, "tools", strict=strict)
        rules.append(f"arguments_{index}: %json {styled}")
    start = 'start: "[" call (", " call)* "]"' if several else "start: call"
    source = "\n".join([start, f"call: {' | '.join(calls)}", *rules])
    return _grammar(source, "tools", is_json=True)


def arguments_schema(function: Json) -> Json:
    schema: Json = function.get("parameters") or _NO_ARGUMENTS
    return schema | {"type": "object"}


def styled_schema(schema: Json, field: str, *, strict: bool = True) -> str:
    """Serialise `schema` with llguidance's options, and check its size.

    Many have keywords that no grammar can enforce. Only a `strict` one is refused for them.
    """
    _check_given(len(json.dumps(schema, ensure_ascii=False, separators=(",", ":"))), field)
    options = _JSON_STYLE if strict else _JSON_STYLE | _LENIENT
    enforced = schema if strict else _without_hard_patterns(schema)
    text = json.dumps(enforced | {"x-guidance": options}, ensure_ascii=False)
    if (count := _count_properties(schema)) > MAX_PROPERTIES:
        raise RequestError(f"{field} has {count} properties; the limit is {MAX_PROPERTIES}", field)
    return text


def _without_hard_patterns(schema: Any) -> Any:
    """Copy a schema without the patterns that llguidance refuses even when it is lenient."""
    if isinstance(schema, list):
        return [_without_hard_patterns(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("const", "enum") else _without_hard_patterns(value)
        for key, value in schema.items()
        if not (key == "pattern" and isinstance(value, str) and _BEYOND_REGULAR.search(value))
    }


def _count_properties(schema: Json) -> int:
    count, unseen = 0, list[Any]([schema])
    while unseen:
        if isinstance(value := unseen.pop(), dict):
            count += len(own) if isinstance(own := value.get("properties"), dict) else 0
            unseen += value.values()
        elif isinstance(value, list):
            unseen += value
    return count


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _grammar(source: str, field: str, *, is_json: bool = False) -> Grammar:
    check_length(len(source), field)
    return Grammar(source, field, is_json)


def check_length(characters: int, field: str) -> None:
    """Refuse a grammar that has grown too long, from many schemas or from their references."""
    if characters > _MAX_SOURCE_CHARACTERS:
        sizes = f"{characters} characters; the limit is {_MAX_SOURCE_CHARACTERS}"
        raise RequestError(f"{field} makes a grammar of {sizes}", field)


def _check_given(characters: int, field: str) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        message = f"{field} has {characters} characters; the limit is {MAX_GRAMMAR_CHARACTERS}"
        raise RequestError(message, field)

"""Grammars for arguments that are written as literals: Python's, or Gemma 4's variant of JSON."""

import json
from contextlib import suppress
from functools import cached_property

from whimbrel.core.errors import RequestError
from whimbrel.text.chat import Json
from whimbrel.text.grammar import arguments_schema, literal
from whimbrel.text.lark import SPACE, Rules
from whimbrel.text.parameters import properties_of, python_constants, standalone
from whimbrel.text.replies.literals import GEMMA, GEMMA_QUOTE, Syntax
from whimbrel.text.replies.values import bare_string, resolved

COMMA, _COLON = "/, ?/", "/: ?/"

_KEY = "/[A-Za-z_$][0-9A-Za-z_$.-]*/"
_SINGLE_QUOTED = r"""/'([^'\\]|\\[\\'"nrt])*'/"""
_MAX_DEPTH = 6  # which bounds the unrolling of a recursive schema


class Literals:
    """Builds Lark expressions for one request's arguments, as `replies.literals` reads them.

    What only `%json` can enforce, such as a string's pattern, must be written as JSON.
    """

    def __init__(self, rules: Rules, syntax: Syntax) -> None:
        self._rules, self._syntax = rules, syntax
        self._known: dict[tuple[str, str, int], str] = {}

    def arguments(self, function: Json) -> str:
        """Match a call's arguments and the brackets around them."""
        opener, separator, closer, _ = self._syntax
        if function.get("strict"):
            root = arguments_schema(function)
            members = self._members(function["name"], root, root, 0)
        else:
            members = _any_number(f"{_KEY} {literal(separator)} {self._any_value}")
        return f"{literal(opener)} {members} {literal(closer)}"

    @cached_property
    def _string(self) -> str:
        rules = self._rules
        if self._syntax is not GEMMA:
            return rules.any_of([rules.json({"type": "string"}), _SINGLE_QUOTED])
        piece = rules.through(GEMMA_QUOTE)  # a quote that words follow is part of the string
        more = rf"{SPACE} /[^<)\]}},:\s]/ {piece}"
        return rules.rule(f"{rules.marker(GEMMA_QUOTE)} {piece} ({more})*")

    @cached_property
    def _any_value(self) -> str:
        member = f"{_KEY if self._syntax is GEMMA else self._string} {_COLON} any_value"
        options = [
            self._string,
            self._rules.json({"type": ["number", "boolean", "null"]}),
            '"True" | "False" | "None"',
            f'"[" {_any_number("any_value")} "]"',
            f'"{{" {_any_number(member)} "}}"',
        ]
        return self._rules.named("any_value", " | ".join(options))

    def _quoted(self, text: str) -> str:
        if self._syntax is not GEMMA:
            return f"({literal(literal(text))} | {literal(repr(text))})"
        quote = self._rules.marker(GEMMA_QUOTE)
        return f"{quote} {literal(text)} {quote}"

    def _members(self, name: str, schema: Json, root: Json, depth: int) -> str:
        properties, required = properties_of(name, schema)
        is_gemma, items = self._syntax is GEMMA, []
        # Gemma's template sorts the keys, so that is the order in which the model writes them.
        for key in sorted(properties, key=str.lower) if is_gemma else properties:
            is_bare = is_gemma or not depth
            head = (
                literal(key + self._syntax.separator)
                if is_bare
                else f"{self._quoted(key)} {_COLON}"
            )
            value = self._value(name, properties[key], root, depth + 1)
            items.append((f"{head} {value}", key in required))
        return self._rules.separated(items, COMMA)

    def _value(self, name: str, schema: object, root: Json, depth: int) -> str:
        if (key := (name, json.dumps(schema), depth)) not in self._known:
            native = self._native(name, schema, root, depth) if depth < _MAX_DEPTH else None
            options = [native or self._rules.json(standalone(name, schema, root))]
            options += map(literal, python_constants(schema, root))
            self._known[key] = self._rules.any_of(options)
        return self._known[key]

    def _native(self, name: str, schema: object, root: Json, depth: int) -> str | None:
        if bare := bare_string(schema, root):
            strings = list(map(self._quoted, bare.choices)) if bare.choices else [self._string]
            return " | ".join(strings + ['"null" | "None"'] * bare.nullable)
        match schema := resolved(schema, root):
            case {"anyOf": [option, {"type": "null"}], **others} if not others:
                return f'{self._value(name, option, root, depth + 1)} | "null"'
            case {"type": "array", "items": items, **others} if not others:
                return f'"[" {_any_number(self._value(name, items, root, depth + 1))} "]"'
            case {"type": "object", "properties": dict(), "additionalProperties": False}:
                with suppress(RequestError):  # it has keywords that are left to `%json`
                    return f'"{{" {self._members(name, schema, root, depth)} "}}"'
        return None


def _any_number(item: str) -> str:
    return f"({item} ({COMMA} {item})*)?"

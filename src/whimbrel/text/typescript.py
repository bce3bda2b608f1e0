"""Declares tools as TypeScript types, which is how Kimi K2.5 reads them."""

import json
from collections.abc import Sequence
from typing import Any

from whimbrel.text.chat import Json

_INDENT = "  "
_NAMES = {"integer": "number", "object": "{}", "array": "Array<any>"}
_LIMITS = {  # the keywords that become a comment, by type
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


class UnsupportedSchema(Exception):
    """A schema that has no form in this notation."""


def declare(tools: Sequence[Json]) -> str:
    """Write a namespace with a function type for each tool. Keys must be sorted already."""
    try:
        body = "".join(_Function(tool["function"]).declaration() for tool in tools)
    except (AttributeError, KeyError, TypeError) as error:  # a keyword has the wrong kind of value
        raise UnsupportedSchema from error
    return f"# Tools\n\n## functions\nnamespace functions {{\n{body}}}\n"


class _Function:
    """One tool, whose schemas may refer to its parameters and to their `$defs`."""

    def __init__(self, function: Json) -> None:
        self._function = function
        self._root = function.get("parameters") or {}
        self._definitions = self._root.get("$defs") or {}
        self._is_recursive = False

    def declaration(self) -> str:
        parameters, text = self._object(self._root, ""), ""
        if self._is_recursive:
            fields = [self._field(self._root, key, _INDENT) for key in self._root["properties"]]
            parameters, text = "parameters", f"interface parameters {_braced(fields, '')}\n"
        for name, schema in self._definitions.items():
            text += f"{_description(schema, '')}interface {name} {self._type(schema, '')}\n"
        text += _description(self._function, "")
        return f"{text}type {self._function['name']} = (_: {parameters}) => any;\n"

    def _type(self, schema: Any, indent: str) -> str:
        match schema:
            case bool():
                return "any" if schema else "null"
            case {"$ref": "#"}:
                self._is_recursive = True
                return "parameters"
            case {"$ref": str(reference)}:
                name = reference.removeprefix("#/$defs/")
                if name in self._definitions:
                    return name
            case {"anyOf": options}:
                return " | ".join(self._type(option, indent) for option in options)
            case {"enum": values}:
                return " | ".join(f'"{it}"' if isinstance(it, str) else str(it) for it in values)
            case {"type": list(names)}:
                return " | ".join(_NAMES.get(name, name) for name in map(str, names))
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                items, inner = schema.get("items") or {}, indent + _INDENT
                if comments := _comments(items, inner):
                    return f"Array<\n{comments}{inner}{self._type(items, inner)}\n{indent}>"
                return f"Array<{self._type(items, indent)}>"
            case {"type": str(name)}:
                return _NAMES.get(name, name)
            case {} if not schema:
                return "any"
        raise UnsupportedSchema

    def _object(self, schema: Json, indent: str) -> str:
        required, inner = schema.get("required", ()), indent + _INDENT
        keys = sorted(schema.get("properties", ()), key=lambda key: key not in required)
        fields = [self._field(schema, key, inner) for key in keys]
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self._type(others, inner)
            fields.append(f"{inner}[k: string]: {kind}")
        return _braced(fields, indent)

    def _field(self, holder: Json, key: str, indent: str) -> str:
        schema = holder["properties"][key]
        comments = _comments(schema, indent)
        if isinstance(schema, dict) and (default := schema.get("default")) is not None:
            shown = (
                default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
            )
            comments += f"{indent}// Default: {shown}\n"
        mark = "" if key in holder.get("required", ()) else "?"
        return f"{comments}{indent}{key}{mark}: {self._type(schema, indent)}"


def _braced(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _comments(schema: Any, indent: str) -> str:
    """Write a schema's description and its limits, each line ending in a newline."""
    if isinstance(schema, bool):
        return ""
    is_plain = schema.keys().isdisjoint(("$ref", "anyOf", "enum"))
    keywords = _LIMITS.get(str(schema.get("type")), ()) if is_plain else ()
    limits = ", ".join(f"{key}: {schema[key]}" for key in keywords if key in schema)
    return _description(schema, indent) + (f"{indent}// {limits}\n" if limits else "")


def _description(holder: Json, indent: str) -> str:
    lines = holder["description"].split("\n") if holder.get("description") else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)

"""Arguments in formats that write each value between tags: strings bare, and the rest as JSON."""

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from whimbrel.text.chat import Json, parse_json
from whimbrel.text.replies.reader import Reader, Wait

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
DEFINITIONS = ("$defs", "definitions")


class MalformedCall(Exception):
    """What the model wrote cannot be read as a call without guessing."""


class BareString(NamedTuple):
    """A parameter of a strict tool that is written without quotes."""

    choices: list[str] | None  # None if any text will do
    nullable: bool


def read_value(
    reader: Reader, openers: tuple[str, ...], closers: tuple[str, ...], following: tuple[str, ...]
) -> Wait[str]:
    """Read a value, up to the closing tag that ends it.

    These formats have no escapes, so a value may hold tags. A closing tag ends it only if it
    closes no tag inside the value, and one of the `following` tags comes next.
    """
    pieces: list[str] = []
    depth = 0
    while True:
        text, marker = yield from reader.read_until(*openers, *closers)
        if marker is None:
            raise MalformedCall
        pieces.append(text)
        space = ""
        if marker in openers:
            depth += 1
        elif depth:
            depth -= 1
        else:
            space = yield from reader.read_whitespace()
            for tag in following:
                if (yield from reader.peek(tag)):
                    return "".join(pieces)
        pieces.append(marker + space)


def put(arguments: Json, key: str, value: Any) -> None:
    if key in arguments:  # keeping either value would lose the other
        raise MalformedCall
    arguments[key] = value


def _parse(text: str) -> Any:
    return parse_json({"True": "true", "False": "false"}.get(text, text))


def typed(
    text: str,
    function: Json | None,
    key: str,
    *,
    writes_none: bool = False,
    parse: Callable[[str], Any] = _parse,
) -> Any:
    """Convert `text` to the value that it stands for. Only the schema can tell 1 from "1".

    With `writes_none`, the format's templates spell null as Python does. `parse` gives None
    for what it cannot read.
    """
    match function:
        case {"parameters": {"properties": {**properties}} as root}:
            schema = properties.get(key)
        case _:
            schema, root = None, {}
    types, bare = _resolved_types(schema, root), bare_string(schema, root)
    if bare and text in (bare.choices or ()):
        return text
    is_nullable = bare.nullable if bare else "null" in types
    is_never_text = types and "string" not in types
    if (text == "null" or (writes_none and text == "None")) and (is_nullable or is_never_text):
        return None
    if function and function.get("strict"):
        return _strictly_typed(text, bare)
    value = parse(text)
    if text == "null":
        return text if types == ["string"] else None
    return text if value is None or "string" in types else value


def bare_string(schema: Any, root: Json) -> BareString | None:
    """Describe a schema that is a string or a choice of strings, either of them nullable.

    Others give None: they can only be enforced on JSON, so a strict call quotes their strings.
    """
    schema = resolved(schema, root)
    is_union = isinstance(schema, dict) and schema.keys() == {"anyOf"}
    options = schema["anyOf"] if is_union and isinstance(schema["anyOf"], list) else [schema]
    values: list[Any] = []
    any_text = False
    for option in (resolved(each, root) for each in options):
        if not isinstance(option, dict) or not option.keys() <= {"type", "enum"}:
            return None
        types = _types({"type": option.get("type", ["string", "null"])})
        if not option or any(name not in ("string", "null") for name in types):
            return None
        listed = option.get("enum", [None])
        if not isinstance(listed, list) or not all(isinstance(it, str | None) for it in listed):
            return None
        values += [it for it in listed if ("null" if it is None else "string") in types]
        any_text |= "enum" not in option and "string" in types
    choices = [value for value in values if value is not None]
    if not (any_text or choices):
        return None
    return BareString(None if any_text else choices, nullable=None in values)


def _strictly_typed(text: str, bare: BareString | None) -> Any:
    if bare:
        return text
    value = _parse(text)
    if value is None and text.strip() != "null":
        raise MalformedCall
    return value


def resolved(schema: Any, root: Json) -> Any:
    """Strip a schema's annotations, and replace a lone `$ref` by its definition."""
    schema = _without_annotations(schema)
    match schema:
        case {"$ref": str(reference), **others} if not others:
            match reference.split("/"):
                case ["#", group, name] if isinstance(root.get(group), dict):
                    return _without_annotations(root[group].get(name))
    return schema


def _without_annotations(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {key: value for key, value in schema.items() if key not in ANNOTATIONS}


def _resolved_types(schema: Any, root: Json) -> list[Any]:
    """The types that a schema names, through any depth of references and unions."""
    types, unseen, followed = [], [schema], set[str]()
    while unseen:
        if not isinstance(schema := unseen.pop(), dict):
            continue
        if own := _types(schema):
            types += own
            continue
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            unseen.append(_pointed_at(reference, root))
        for key in ("anyOf", "oneOf", "allOf"):
            unseen += options if isinstance(options := schema.get(key), list) else ()
    return types


def _pointed_at(reference: str, root: Json) -> Any:
    document, *path = unquote(reference).split("/")
    value: Any = root if document == "#" else None
    for step in path:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        key = step.replace("~1", "/").replace("~0", "~")
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _types(schema: Any) -> list[Any]:
    match schema:
        case {"type": list(names)}:
            return names
        case {"type": name}:
            return [name]
        case {"enum": [str(), *_]} | {"const": str()}:
            return ["string"]
    return []

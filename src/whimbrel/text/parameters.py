"""Takes a strict tool's schema apart, for formats that write each argument on its own."""

import json

from whimbrel.core.errors import RequestError
from whimbrel.text.chat import Json
from whimbrel.text.replies.values import ANNOTATIONS, DEFINITIONS, resolved

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
_ANY_TYPE_KEYWORDS = ("enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if")
_CONSTANTS = {"boolean": ["True", "False"], "null": ["None"]}


def python_constants(schema: object, root: Json) -> list[str]:
    """Return those of `True`, `False` and `None` that the schema's types plainly allow."""
    match schema := resolved(schema, root):
        case {"anyOf": list(options), **others} if not others:
            options = [resolved(option, root) for option in options]
        case _:
            options = [schema]
    names: list[object] = []
    for option in options:
        if isinstance(option, dict) and option.keys().isdisjoint(_ANY_TYPE_KEYWORDS):
            names += given if isinstance(given := option.get("type"), list) else [given]
    return [word for name, words in _CONSTANTS.items() if name in names for word in words]


def properties_of(name: str, root: Json) -> tuple[Json, set[str]]:
    """Return a strict tool's properties, and the names of those that are required."""
    if others := sorted(root.keys() - _OBJECT_KEYWORDS - ANNOTATIONS):
        raise _unenforceable(name, f"{others[0]:.40} beside its properties")
    properties, required = root.get("properties", {}), root.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        raise _unenforceable(name, "malformed properties")
    if not all(isinstance(key, str) and key in properties for key in required):
        raise _unenforceable(name, "a required parameter that is not in its properties")
    return properties, set(required)


def standalone(name: str, schema: object, root: Json) -> Json:
    """Return one parameter's schema, with the definitions that it may refer to."""
    text = json.dumps(schema)
    references = text.count('"$ref": "')
    if references != sum(text.count(f'"$ref": "#/{group}/') for group in DEFINITIONS):
        raise _unenforceable(name, "a $ref that does not point into $defs")
    definitions = {group: root[group] for group in DEFINITIONS if references and group in root}
    if '"$ref": "#"' in json.dumps(definitions):
        raise _unenforceable(name, "a $ref that does not point into $defs")
    return {"allOf": [schema], **definitions}


def _unenforceable(name: str, cause: str) -> RequestError:
    message = f"strict cannot be enforced in this model's format: tool {name!r:.70} has {cause}"
    return RequestError(message, "tools")

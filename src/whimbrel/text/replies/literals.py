"""Arguments in formats that write them as literals: Python's, and Gemma 4's variant of JSON."""

import json
import re
from typing import Any, NamedTuple

from whimbrel.text.chat import Json, parse_json
from whimbrel.text.replies.reader import Reader, Wait
from whimbrel.text.replies.values import MalformedCall, put

GEMMA_QUOTE = '<|"|>'

_MAX_DEPTH = 64
_BEFORE_STRING, _AFTER_STRING = tuple("([{,:="), tuple(")]},:")
_BARE_KEY = re.compile(r"""[^\n,()\[\]{}'"]+""")
_CONSTANTS = {"True": True, "False": False, "None": None, "null": None}
_ESCAPE = re.compile(
    r"""\\([\\'"abfnrtv\n]|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}|(u|U000[0-9a-fA-F]|U0010)[0-9a-fA-F]{4})"""
)


class Syntax(NamedTuple):
    """How one format writes a call's arguments. Values may always be JSON."""

    opener: str
    separator: str  # between an argument's name and its value
    closer: str
    quotes: tuple[str, ...]


PYTHON = Syntax("(", "=", ")", ('"""', "'''", '"', "'"))
GEMMA = Syntax("{", ":", "}", (GEMMA_QUOTE, '"'))


def read_arguments(reader: Reader, syntax: Syntax) -> Wait[Json]:
    """Read a call's arguments, from after their opening bracket through the closing one."""
    members = yield from _read_members(reader, syntax, 0)
    # JSON joins surrogate pairs, and refuses lone ones.
    arguments: Json | None = parse_json(json.dumps(members))
    if arguments is None:
        raise MalformedCall
    return arguments


def parse(text: str) -> Any:
    """Parse one value in JSON or Python, or return `None` if it is neither."""
    if (value := parse_json(text)) is not None:
        return value
    reader = Reader()
    reader.text, reader.ended = f"value={text})", True
    try:
        next(read_arguments(reader, PYTHON))  # never waits, since the text has ended
    except StopIteration as done:
        return done.value["value"] if len(done.value) == 1 and not reader.text else None
    except MalformedCall:
        return None


def python_literal(value: Any) -> str:
    """Write a JSON value as Python, with strings in double quotes."""
    if isinstance(value, dict):
        members = (f"{python_literal(key)}: {python_literal(it)}" for key, it in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(python_literal, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _read_members(reader: Reader, syntax: Syntax, depth: int) -> Wait[Json]:
    separator, closer = (":", "}") if depth else (syntax.separator, syntax.closer)
    members = Json()
    while not (yield from reader.accept(closer)):
        if (key := (yield from _read_string(reader, syntax))) is None:
            key = (yield from reader.read_until(separator))[0].strip()
            if not _BARE_KEY.fullmatch(key):
                raise MalformedCall
        elif not (yield from reader.accept(separator)):
            raise MalformedCall
        put(members, key, (yield from _read_item(reader, syntax, depth, closer)))
    return members


def _read_item(reader: Reader, syntax: Syntax, depth: int, closer: str) -> Wait[Any]:
    """Read a value, and the comma after it unless `closer` comes next."""
    value = yield from _read_value(reader, syntax, depth + 1)
    if not ((yield from reader.accept(",")) or (yield from reader.peek(closer))):
        raise MalformedCall
    return value


def _read_value(reader: Reader, syntax: Syntax, depth: int) -> Wait[Any]:
    if depth > _MAX_DEPTH:
        raise MalformedCall
    if (text := (yield from _read_string(reader, syntax))) is not None:
        return text
    if (yield from reader.accept("{")):
        return (yield from _read_members(reader, syntax, depth))
    if (yield from reader.accept("[")):
        items = []
        while not (yield from reader.accept("]")):
            items.append((yield from _read_item(reader, syntax, depth, "]")))
        return items
    word = (yield from reader.look_ahead(*_AFTER_STRING)).strip()
    yield from reader.accept(word)
    if word not in _CONSTANTS and parse_json(word) is None:
        raise MalformedCall
    return _CONSTANTS[word] if word in _CONSTANTS else parse_json(word)


def _read_string(reader: Reader, syntax: Syntax) -> Wait[str | None]:
    """Read a string, if one comes next.

    Gemma has no escapes, and LFM2.5's template writes none, so a string may hold its own quote.
    A quote ends it only if punctuation follows, and it closes no string inside this one.
    """
    for quote in syntax.quotes:
        if (yield from reader.accept(quote)):
            break
    else:
        return None
    escapes = () if quote == GEMMA_QUOTE else ("\\\\", f"\\{quote[0]}")
    pieces: list[str] = []
    depth = 0
    while True:
        text, marker = yield from reader.read_until(quote, *escapes)
        if marker is None:
            raise MalformedCall
        pieces.append(text)
        if marker == quote:
            marker += yield from reader.read_whitespace()
            if not reader.text.startswith(_AFTER_STRING):
                depth += text.rstrip().endswith(_BEFORE_STRING)
            elif depth:
                depth -= 1
            else:
                return _unescaped("".join(pieces), quote) if escapes else "".join(pieces)
        pieces.append(marker)


def _unescaped(text: str, quote: str) -> str:
    if quote == '"' and isinstance(value := parse_json(f'"{text}"'), str):
        return value
    return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)

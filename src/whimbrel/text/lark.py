"""Builds grammars in llguidance's Lark dialect, over text that may hold special tokens."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

from whimbrel.core.grammar import Grammar
from whimbrel.text.chat import Json
from whimbrel.text.grammar import check_length, literal, styled_schema

SPACE = r"/[ \t\n]{1,8}/?"  # bounded, or a model could fill the context with it
_ANY = "(?s:.*)"
_TEXT = "/(?s:.+)/?"


class Rules:
    """The rules of one grammar. Methods return an expression that other rules can use.

    llguidance never matches a special token by its text. A reply's parser sees only text, so
    each marker is accepted both as its token and spelled out.
    """

    def __init__(self, special: Mapping[str, int], end_tokens: Collection[int], field: str) -> None:
        self._special = {text: id for text, id in special.items() if id not in end_tokens}
        self._field = field
        self._names: dict[tuple[str, str], str] = {}
        self._length = 0

    def grammar(self, start: str) -> Grammar:
        lines = [f"{name}{options}: {body}" for (body, options), name in self._names.items()]
        return Grammar("\n".join([f"start: {start}", *lines]), self._field)

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._length += len(body)
            check_length(self._length, self._field)
            self._names[body, options] = f"rule_{len(self._names)}"
        return self._names[body, options]

    def named(self, name: str, body: str) -> str:
        """Define a rule under a chosen name, so that rules can be recursive."""
        self._names[body, ""] = name
        return name

    def separated(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Match `items` in order, with separators between. Each says whether it is required."""
        first = rest = '""'  # the items from here on, without and with a separator before them
        for item, is_required in reversed(items):
            first = self.rule(f"{item} {rest}" if is_required else f"{item} {rest} | {first}")
            rest = self.rule(f"({separator} {item}){'' if is_required else '?'} {rest}")
        return first

    def any_of(self, options: Sequence[str]) -> str:
        return self.rule(" | ".join(options))

    def json(self, schema: Json) -> str:
        return self.rule(f"%json {styled_schema(schema, self._field)}")

    def nested(self, grammar: Grammar) -> str:
        return self.rule(f"%lark {{\n{grammar.source}\n}}")

    def first_match(self, regex: str) -> str:
        """A lazy match of `regex`: once it has matched, free text beside it cannot go on."""
        return self.rule(f"/{regex}/", "[lazy]")

    def marker(self, text: str, *, may_be_spelled: bool = True) -> str:
        before, token, after = self._split(text)
        if token is None:
            return literal(text)
        pieces = [before and literal(before), f"<[{token}]>", after and literal(after)]
        as_token = " ".join(filter(None, pieces))
        return self.any_of([as_token, literal(text)]) if may_be_spelled else as_token

    def free_text(
        self, branches: Mapping[str, str], *others: str, may_end: bool, without: Sequence[str] = ()
    ) -> str:
        """Match any text up to the first marker in `branches`, and then what that marker maps to.

        `others` are further ways to go on. With `may_end`, no marker needs to come. The tokens
        of `without` are left to other rules, since llguidance gives a token only one reading.
        """
        options = [*others, _TEXT] if may_end else [*others]
        reserved = {self._special.get(text) for text in without}
        for text, following in branches.items():
            ways = [self.first_match(_ANY + escape(text))]
            before, token, after = self._split(text)
            if token is not None:
                reserved.add(token)
                lead = f"/{_ANY}{escape(before)}/" if before else _TEXT
                ways.append(f"{lead} <[{token}]> {after and literal(after)}")
            options.append(f"{self.any_of(ways)} {following}")
        if unreserved := sorted(id for id in self._special.values() if id not in reserved):
            return self.rule(f"({_TEXT} {self.rule(_ranges(unreserved))})* {self.any_of(options)}")
        return self.any_of(options)

    def through(self, *markers: str) -> str:
        """Match any text, up to and including the first of `markers`."""
        return self.free_text(dict.fromkeys(markers, ""), may_end=False)

    def _split(self, text: str) -> tuple[str, int | None, str]:
        """Split `text` around the longest special token in it."""
        if not (found := [each for each in self._special if each in text]):
            return text, None, ""
        before, token, after = text.partition(max(found, key=len))
        return before, self._special[token], after


def escape(text: str) -> str:
    """A regex for exactly `text`."""
    return re.sub(r"[^0-9A-Za-z]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


def _ranges(tokens: list[int]) -> str:
    runs = groupby(enumerate(tokens), key=lambda pair: pair[1] - pair[0])
    bounds = ([token for _, token in run] for _, run in runs)
    return "<[" + ",".join(f"{run[0]}-{run[-1]}" for run in bounds) + "]>"

"""An argument parser that reads command lines as `getopt` does."""

import argparse
import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from whimbrel.core.errors import WhimbrelError


class Flag(NamedTuple):
    name: str  # with its dashes, and any dotted keys
    value: str | None


class Line(NamedTuple):
    """A command's words: its flags, and each other word with the list flag that it follows."""

    flags: list[Flag]
    bare: list[tuple[str, str | None]]
    places: dict[str, int]  # of each flag as it was typed: how many of `bare` came before it


class Parser(argparse.ArgumentParser):
    """Parses one command's words. Flags may stand anywhere, and are never abbreviated.

    Unlike in plain `argparse`, a flag's value may start with a dash, as API keys do, and a flag
    with several values (`nargs="+"`) leaves the command the positional arguments that it needs.
    A long flag may have `_` for `-`.
    """

    def __init__(self, **keywords: Any) -> None:
        formatter = partial(_HelpFormatter, max_help_position=30)
        super().__init__(allow_abbrev=False, formatter_class=formatter, **keywords)
        self.register("type", int, _integer)
        # Flags that `rewrite` replaces before they are parsed, and whether each takes a value.
        self.foreign: dict[str, bool] = {}
        self.rewrite: Callable[[Line], Line] = lambda line: line

    def parse_command(self, words: Sequence[str]) -> argparse.Namespace:
        try:
            named, bare, _ = self.rewrite(self._split(words))
        except WhimbrelError as error:
            self.error(str(error))
        flags = [name if value is None else f"{name}={value}" for name, value in named]
        surplus = len(bare) - sum(
            not action.option_strings and action.nargs != "*" for action in self._actions
        )
        positionals: list[str] = []
        more_values: list[tuple[str, str]] = []
        for word, dest in bare:
            if dest and len(more_values) < surplus:
                more_values.append((word, dest))
            else:
                positionals.append(word)
        args = self.parse_args([*flags, "--", *positionals] if positionals else flags)
        for word, dest in more_values:
            getattr(args, dest).append(word)
        return args

    def knows(self, name: str) -> bool:
        return name in self.foreign or name in self._option_string_actions

    def takes_value(self, name: str, place: str = "") -> bool:
        """Whether a flag has a value. An unknown one is an error, which says `place` after it."""
        if name in self.foreign:
            return self.foreign[name]
        if name not in (own := self._option_string_actions):
            if close := difflib.get_close_matches(name, [*own, *self.foreign], n=1):
                self.error(f"no such flag: {name}{place}; the closest is {close[0]}")
            advice = place or "; if it is an argument, put -- before it"
            self.error(f"no such flag: {name!r:.60}{advice}")
        return own[name].nargs != 0

    def _split(self, words: Sequence[str]) -> Line:
        line, open_list, rest = Line([], [], {}), None, iter(words)
        for word in rest:
            if word == "--":
                line.bare.extend((each, None) for each in rest)
            elif word == "-" or not word.startswith("-"):
                line.bare.append((word, open_list))
            else:
                name, value = self._read_flag(word)
                if self.takes_value(name.partition(".")[0]) and value is None:
                    value = next(rest, None)
                line.flags.append(Flag(name, value))
                line.places[name] = len(line.bare)
                action = self._option_string_actions.get(name)
                open_list = action.dest if action and action.nargs == "+" else None
        return line

    def _read_flag(self, word: str) -> Flag:
        """Split `--flag=value` or `-fvalue`. A value that is the next word is left as `None`."""
        name, equals, value = word.partition("=")
        flag, dot, keys = name.partition(".")
        if word.startswith("--") or flag in self.foreign or len(name) == 2:
            return Flag(flag.replace("_", "-") + dot + keys, value if equals else None)
        is_attached = word[:2] in self._option_string_actions or (
            word[:2] in self.foreign and word[2].isdigit()
        )
        return Flag(word[:2], word[2:]) if is_attached else Flag(name, None)

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.nargs in (None, "?") and arg_strings == ["--"]:  # a value, which 3.11 would drop
            value = self._get_value(action, "--")
            self._check_value(action, value)
            return value
        return super()._get_values(action, arg_strings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Keeps the usage to one line, and names a flag's default unless its help does."""

    def add_usage(
        self,
        usage: str | None,
        actions: Iterable[argparse.Action],
        groups: Any,
        prefix: str | None = None,
    ) -> None:
        needed = [action for action in actions if action.required or not action.option_strings]
        super().add_usage(usage, needed, groups, prefix)

    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        if action.default in (None, False, [], argparse.SUPPRESS) or "Default:" in text:
            return text
        return f"{text} Default: {'on' if action.default is True else '%(default)s'}."


def _integer(text: str) -> int:
    return int(re.sub(r"\.0+$", "", text))  # a script that computes a size may print 512.0


def in_range(kind: type, low: int, high: int | None = None) -> Callable[[str], float]:
    """An argument type for an `int` or `float` from `low` to `high`, both included."""

    def convert(text: str) -> float:
        value = _integer(text) if kind is int else float(text)
        if not value >= low or (high is not None and value > high):
            bounds = f"at least {low}" if high is None else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    convert.__name__ = kind.__name__  # argparse names it when the text is no number
    return convert

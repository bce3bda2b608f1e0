"""An argument parser that reads command lines as `getopt` does."""

import argparse
import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """Parses one command's words. Flags may stand anywhere, and are never abbreviated.

    Unlike in plain `argparse`, a flag's value may start with a dash, as API keys do, and a flag
    with several values (`nargs="+"`) leaves the command the positional arguments that it needs.
    """

    def __init__(self, **keywords: Any) -> None:
        formatter = partial(_HelpFormatter, max_help_position=30)
        super().__init__(allow_abbrev=False, formatter_class=formatter, **keywords)
        self.register("type", int, _integer)

    def parse_command(self, words: Sequence[str]) -> argparse.Namespace:
        flags, bare = self._split(words)
        surplus = len(bare) - sum(not action.option_strings for action in self._actions)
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

    def _split(self, words: Sequence[str]) -> tuple[list[str], list[tuple[str, str | None]]]:
        """The flags as `--flag=value`, and each other word with the list flag that it follows."""
        flags: list[str] = []
        bare: list[tuple[str, str | None]] = []
        open_list, rest = None, iter(words)
        for word in rest:
            if word == "--":
                bare += [(each, None) for each in rest]
            elif word == "-" or not word.startswith("-"):
                bare.append((word, open_list))
            else:
                name = word.partition("=")[0] if word.startswith("--") else word[:2]
                action = self._find_flag(name, word)
                value = next(rest, None) if word == name and action.nargs != 0 else None
                flags.append(word if value is None else f"{name}={value}")
                open_list = action.dest if action.nargs == "+" else None
        return flags, bare

    def _find_flag(self, name: str, word: str) -> argparse.Action:
        known = self._option_string_actions
        if name not in known:
            if close := difflib.get_close_matches(name, known, n=1):
                self.error(f"no such flag: {name}; the closest is {close[0]}")
            shown = name if name.startswith("--") else word  # a flag's value may be a secret
            self.error(f"no such flag: {shown!r:.60}; if it is an argument, put -- before it")
        return known[name]

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.nargs in (None, "?") and arg_strings == ["--"]:  # a value, which 3.11 would drop
            value = self._get_value(action, "--")
            self._check_value(action, value)
            return value
        return super()._get_values(action, arg_strings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


class _HelpFormatter(argparse.HelpFormatter):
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
        if action.default in (None, False, argparse.SUPPRESS) or "Default:" in text:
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

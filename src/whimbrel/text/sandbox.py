"""Jinja's sandbox, with limits on the text that a template writes and on the time that it takes.

A template is the model's, but a request steers it: it may write one variable for each message, or
search all the messages for each of them.
"""

import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from whimbrel.core.errors import RequestError
from whimbrel.core.memory import reserve

MAX_CHARACTERS = 2**26  # twice what a body can hold
MAX_SECONDS = 10  # of CPU time
_STEPS = 1024  # between two looks at the clock
_CHARACTER = 4  # bytes at most


class _Rendering(threading.local):
    steps, deadline = 0, float("inf")


_rendering = _Rendering()


def _step() -> None:
    _rendering.steps = steps = _rendering.steps + 1
    if not steps % _STEPS and time.thread_time() > _rendering.deadline:
        message = f"the chat template takes more than {MAX_SECONDS} s for these messages"
        raise RequestError(message, "messages")


def _check_length(length: int) -> None:
    if length > MAX_CHARACTERS:
        message = f"the chat template writes more than {MAX_CHARACTERS} characters"
        raise RequestError(message, "messages")


class Sandbox(ImmutableSandboxedEnvironment):
    """Checks the clock as a template reads its input, and the length as it joins texts."""

    intercepted_binops = frozenset("+*")

    @staticmethod
    def render(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        _rendering.deadline = time.thread_time() + MAX_SECONDS
        try:
            return template.render(variables)
        finally:
            _rendering.deadline = float("inf")

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Join the output of the template, or of one of its macros."""
        kept, length = [], 0
        for piece in pieces:
            _check_length(length := length + len(piece))
            kept.append(piece)
        reserve(_CHARACTER * length, "the text of its chat", "messages")
        return "".join(kept)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _step()
        if operator == "+":
            if isinstance(left, str) and isinstance(right, str):
                _check_length(len(left) + len(right))
            return left + right
        for items, count in (left, right), (right, left):
            if isinstance(items, str | list) and isinstance(count, int):
                _check_length(len(items) * count)
        return left * right

    def getattr(self, obj: Any, attribute: str) -> Any:
        _step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _step()
        return super().getitem(obj, argument)

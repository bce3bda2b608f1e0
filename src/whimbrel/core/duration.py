"""Reads how long a model stays loaded, as Ollama writes it."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_PART = rf"({_NUMBER})({'|'.join(_UNITS)})"
_DURATION = re.compile(rf"[-+]?(?:({_NUMBER})|(?:{_PART}){{1,8}})")


def duration(given: float | str) -> float:
    """The seconds of a number, or of a text such as `1h30m`. A negative one is infinity."""
    if isinstance(given, str):
        if (match := _DURATION.fullmatch(given)) is None:
            raise ValueError(f"takes seconds or a duration such as 5m, not {given!r:.40}")
        parts = re.findall(_PART, given) or [(match[1], "s")]
        seconds = sum(float(count) * _UNITS[unit] for count, unit in parts)
        given = -seconds if given.startswith("-") else seconds
    return math.inf if given < 0 else given

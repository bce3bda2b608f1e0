"""Signs of life from inside a step, which tell a slow step from a hung engine."""

import math
import threading
import time
from collections.abc import Callable

_SECONDS = 1  # between two reports at least


class _Listener(threading.local):
    report: Callable[[], object] | None = None
    last = -math.inf


_listener = _Listener()


def on_progress(report: Callable[[], object]) -> None:
    """Call `report` about once a second for as long as this thread makes progress."""
    _listener.report = report


def note_progress() -> None:
    """Call this as a bounded piece of work begins, such as a layer of a model."""
    if _listener.report and (now := time.monotonic()) - _listener.last > _SECONDS:
        _listener.last = now
        _listener.report()

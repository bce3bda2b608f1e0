"""Signs of life from slow work: for the user, and to tell a slow step from a hung engine."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

_SECONDS = 1  # between two reports at least
_LOG_SECONDS = 3  # between two lines of a meter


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


@contextmanager
def progress_meter(title: str, *, is_shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share of some work that is done.

    Once the work proves slow, that is shown on stderr if it is a terminal, and else in the log.
    """
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    due, has_line = time.monotonic() + _SECONDS, False

    def advance(share: float) -> None:
        nonlocal due, has_line
        note_progress()
        if is_shown and (now := time.monotonic()) > due:
            due, has_line = now + (_SECONDS if is_terminal else _LOG_SECONDS), is_terminal
            if is_terminal:
                print(f"\r{title}: {share:.0%}", end="", file=sys.stderr, flush=True)
            else:
                logger.info("%s: %.0f%%", title, 100 * share)

    try:
        yield advance
    finally:
        if has_line:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

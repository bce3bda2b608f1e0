"""Standard streams that may be closed, full or no longer read."""

import io
import os
import sys
from typing import Any, TextIO

from whimbrel.core.errors import WhimbrelError

_STDOUT = 1


class _Output(io.FileIO):
    """A stream that fails once at most. Only stdout's failure is an error: it has the results."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _point_at_null(self.fileno(), os.O_WRONLY)  # the flush at exit must not fail again
            if self.fileno() != _STDOUT:
                return len(data)
            if isinstance(error, BrokenPipeError):  # as under `| head`, which needs no message
                raise
            raise WhimbrelError(f"cannot write to standard output: {error.strerror}") from error


def guard_streams() -> None:
    """Replace the standard streams by ones that give no traceback.

    A closed one gets its descriptor back, or the next file or socket would take its place. It then
    reads as empty, and cannot be written.
    """
    for descriptor, stream in enumerate([sys.__stdin__, sys.__stdout__, sys.__stderr__]):
        if stream is None:
            _point_at_null(descriptor, os.O_RDONLY if descriptor <= _STDOUT else os.O_WRONLY)
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())
    if sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(1, sys.stdout, "replace")
    if sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(2, sys.stderr, "backslashreplace")


def _guarded(descriptor: int, old: Any, errors: str) -> TextIO:
    file = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
    by_line = not old or old.line_buffering or old.write_through
    return io.TextIOWrapper(file, old and old.encoding, errors, line_buffering=by_line)


def _point_at_null(descriptor: int, mode: int) -> None:
    if (null := os.open(os.devnull, mode)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)

"""Errors that the user can act on. Each is one line and names its cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class WhimbrelError(Exception):
    """The base of every error that is reported without a traceback."""


class SettingsError(WhimbrelError, ValueError):
    """A flag is wrong, or asks for more than this machine or model has."""


class CheckpointError(WhimbrelError, ValueError):
    """A checkpoint is missing, damaged or of a kind that is not supported."""


class RequestError(WhimbrelError, ValueError):
    """A request cannot be run as given."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextExceeded(RequestError):
    """A prompt, with the answer that it asks for, does not fit the context.

    `needed` is their tokens, or `None` for a prompt that was too long to count.
    """

    def __init__(self, message: str, field: str, context: int, needed: int | None = None) -> None:
        super().__init__(message, field)
        self.context, self.needed = context, needed

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.field, self.context, self.needed)


class Overloaded(WhimbrelError):
    """Other requests hold the memory that this one needs, which is `needed` bytes in all."""

    def __init__(self, message: str, needed: int) -> None:
        super().__init__(message)
        self.needed = needed


class TooSlow(RequestError):
    """A request has used up the CPU time that it was given for some work."""


class GenerationError(WhimbrelError):
    """A valid request failed while it ran. Other requests go on."""


class StepFailed(WhimbrelError):
    """An engine step raised. The requests to blame are gone, and the engine can go on."""

    def __init__(self, request_ids: list[int], cause: Exception) -> None:
        super().__init__(f"the engine's step failed with {describe(cause)}")
        self.request_ids = request_ids


class EngineStopped(WhimbrelError):
    """The engine takes no more requests: it was closed, or it has died."""


class RankLost(WhimbrelError):
    """Another rank has ended, so this one cannot go on."""


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Have a `RequestError` say which of `count` prompts it is about, if there are several."""
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"{error} (the prompt at index {index})",)
        raise


def describe(error: BaseException) -> str:
    """An unexpected exception as one short line: its type, and the start of its message."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}".removesuffix(": ")

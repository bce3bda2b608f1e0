"""Bounds the host memory of the requests in flight.

Code that is about to allocate in proportion to a request calls `reserve` first, from the request's
task or from a thread that `asyncio.to_thread` started for it. What it reserves is held until the
reply has been sent. Outside a `MemoryBudget.request` block, as under `LLM`, nothing is limited.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from whimbrel.core.errors import Overloaded, RequestError

MIB = 2**20
SMALL_REQUEST = 8 * MIB

_current: ContextVar["Reservation | None"] = ContextVar("reservation", default=None)


class MemoryBudget:
    """The bytes that all requests may hold together. One request may hold half."""

    def __init__(self, total: int) -> None:
        self.total, self.held = total, 0
        self.peak = 0  # the most that was held since this was last reset
        self.lock = threading.Lock()

    @contextmanager
    def request(self) -> Iterator["Reservation"]:
        """Count what is reserved inside the block as one request's, and release it afterwards."""
        token = _current.set(reservation := Reservation(self))
        try:
            yield reservation
        finally:
            _current.reset(token)
            reservation.close()

    def ceiling(self, size: int, *, is_running: bool = False) -> int:
        """How far a request of `size` may fill the budget.

        Large ones leave room for small ones, and new ones leave room for running ones to grow.
        """
        return self.total * (6 + (size <= SMALL_REQUEST) + is_running) // 8


class Reservation:
    """One request's part of a budget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._is_closed = budget, False
        self.used = 0
        self._held = 0  # at least `used`

    def add(self, size: int, what: str, field: str | None, *, is_running: bool = False) -> None:
        budget = self._budget
        if (needed := self.used + size) > budget.total // 2:
            raise RequestError(
                f"with {what}, the request needs at least {-(-needed // MIB)} MiB of memory; "
                f"the limit for one request is {budget.total // 2 // MIB} MiB",
                field,
            )
        if not self.hold(needed, is_running=is_running):
            raise Overloaded(
                f"there is no room for {what} in the {budget.total // MIB} MiB of memory that "
                "requests in flight may hold: try again later",
                needed,
            )
        self.used = needed

    def hold(self, size: int, *, is_running: bool = False) -> bool:
        """Hold at least `size` bytes in all, if the budget has room for that."""
        budget = self._budget
        with budget.lock:
            if (more := size - self._held) <= 0:
                return True
            # A thread may outlive its request, and must then stop.
            if self._is_closed or budget.held + more > budget.ceiling(size, is_running=is_running):
                return False
            budget.held, self._held = budget.held + more, size
            budget.peak = max(budget.peak, budget.held)
            return True

    def shrink_to(self, size: int) -> None:
        with self._budget.lock:
            self.used = size = min(size, self._held)
            self._budget.held -= self._held - size
            self._held = size

    def close(self) -> None:
        self._is_closed = True
        self.shrink_to(0)


def current_reservation() -> Reservation | None:
    return _current.get()


def reserve(size: int, what: str, field: str | None = None, *, is_running: bool = False) -> None:
    """Add `size` bytes to the current request. `what` is their purpose, such as "its images".

    Raises `RequestError` if no request may have so much, and `Overloaded` if others hold it now.
    """
    if reservation := _current.get():
        reservation.add(size, what, field, is_running=is_running)


@contextmanager
def reserved(size: int, what: str, field: str | None = None) -> Iterator[None]:
    """Like `reserve`, for memory that is free again when the block ends."""
    reserve(size, what, field)
    try:
        yield
    finally:
        if reservation := _current.get():
            reservation.shrink_to(max(reservation.used - size, 0))

"""Admits requests by their memory, for every route at once. `core.memory` keeps the accounts."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from whimbrel.core.errors import Overloaded, WhimbrelError
from whimbrel.core.memory import MIB, MemoryBudget, current_reservation, reserve
from whimbrel.frontend.handle import Handle
from whimbrel.frontend.pricing import unpaid_bytes

T = TypeVar("T")

_PRICING_SECONDS = 1
_POLL_SECONDS = 0.25


class Reservations:
    """Gives each request a reservation, which lasts until its client has taken the reply."""

    def __init__(self, app: ASGIApp, budget: MemoryBudget) -> None:
        self._app, self._budget = app, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def send_paced(message: Message) -> Awaitable[None]:
            is_large = len(message.get("body", b"")) > MIB
            return _send_in_pieces(message, send) if is_large else send(message)

        with self._budget.request():
            await self._app(scope, receive, send_paced)


async def _send_in_pieces(message: Message, send: Send) -> None:
    """Wait for the client between pieces. Sent whole, a reply would lie uncounted in a buffer."""
    body, has_more = message["body"], message.get("more_body", False)
    for end in range(MIB, len(body) + MIB, MIB):
        piece = {"body": body[end - MIB : end], "more_body": has_more or end < len(body)}
        await send({**message, **piece})


@contextmanager
def pricing_answers(handle: Handle, context: int) -> Iterator[None]:
    """Reserve memory for a job's answers as they grow, and fail the job if there is none."""
    loop, paid = asyncio.get_running_loop(), 0

    def price() -> None:
        nonlocal paid, timer
        owed = unpaid_bytes(handle.job, context)
        try:
            reserve(owed - paid, "its answers so far", "max_tokens", is_running=True)
        except WhimbrelError as error:
            handle.cancel(error)
        else:
            paid, timer = owed, loop.call_later(_PRICING_SECONDS, price)

    timer = loop.call_later(_PRICING_SECONDS, price)
    try:
        yield
    finally:
        timer.cancel()


class MemoryQueue:
    """Lets work wait for memory, where a 429 would be of no use to its caller."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._held_by_waiters = 0

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Await `attempt`. If it finds no room, wait for what it needed, and try it again."""
        reservation = current_reservation()
        assert reservation, "only a request can wait for memory"
        kept = reservation.used
        while True:
            try:
                return await attempt()
            except Overloaded as error:
                needed = error.needed
                reservation.shrink_to(kept)
                if self._held_by_waiters + needed > self._budget.ceiling(needed):
                    raise  # they would wait for each other
            self._held_by_waiters += kept
            try:
                while not reservation.hold(needed):
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                self._held_by_waiters -= kept

"""Admits requests by their memory, for every route at once. `core.memory` keeps the accounts."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from whimbrel.core.errors import Overloaded, TooSlow, WhimbrelError
from whimbrel.core.heap import trim_heap
from whimbrel.core.memory import MIB, MemoryBudget, current_reservation
from whimbrel.frontend.handle import Handle
from whimbrel.frontend.pricing import reserve_answers

T = TypeVar("T")

_PRICING_SECONDS = 1
_POLL_SECONDS = 0.25
_BURST = 128 * MIB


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

    async def price() -> None:
        try:
            while True:
                await asyncio.sleep(_PRICING_SECONDS)
                reserve_answers(handle.job, context)
        except WhimbrelError as error:
            handle.cancel(error)

    pricer = asyncio.create_task(price())
    try:
        yield
    finally:
        pricer.cancel()


def return_freed_memory(budget: MemoryBudget) -> None:
    """From now on, give memory back to the system whenever a burst of requests has passed."""
    asyncio.get_running_loop().call_later(_PRICING_SECONDS, return_freed_memory, budget)
    if budget.peak > _BURST and budget.held < _BURST // 4:
        budget.peak = 0
        trim_memory()


def trim_memory() -> None:
    """Collect garbage, and give what is free back to the system."""
    gc.collect()  # a failed request lives on in a cycle with its error
    asyncio.get_running_loop().run_in_executor(None, trim_heap)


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
            except TooSlow:  # the caller may try again
                reservation.shrink_to(kept)
                raise
            self._held_by_waiters += kept
            try:
                while not reservation.hold(needed):
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                self._held_by_waiters -= kept

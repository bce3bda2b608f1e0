"""Reading, awaiting and cancelling a submitted job."""

import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self

from whimbrel.frontend.job import Delta, Job
from whimbrel.frontend.waiting import ROUND_SECONDS


class Handle:
    """Lets one reader follow a running job, from a thread or from an event loop.

    `for` and `async for` give the deltas that have come since the last round, which may be none.
    `wait` and `finished` sleep until the end, and are not woken for each token. All four raise the
    job's error. Leaving a `with` block cancels whatever is still running.
    """

    def __init__(self, job: Job, on_cancel: Callable[[Job], None], grammars: int) -> None:
        self.job, self._on_cancel = job, on_cancel
        self._lock = threading.Lock()  # held while the job is fed or read
        self._backlog: deque[Callable[[], None]] = deque()
        self._compiling = grammars
        self._unfinished = len(job.choices)
        self._is_streamed = self._is_cancelled = False
        self._error: Exception | None = None
        # Unlike `threading.Event`, a `SimpleQueue` has no lock that Ctrl-C could leave taken.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._async_reader: _AsyncReader | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[list[Delta]]:
        self._is_streamed = True
        while not self.is_over:
            yield self._read()
            self._sleep()
        yield self._read()
        self._raise_error()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        self._is_streamed = True
        while not self.is_over:
            yield self._read()
            await self._sleep_async()
        yield self._read()
        self._raise_error()

    def wait(self, report: Callable[[int], object] | None = None) -> None:
        """Sleep until the end. `report` is told how many choices are done, a few times a second."""
        while not self.is_over:
            self._sleep()
            if report:
                report(len(self.job.choices) - self._unfinished)
        self._raise_error()

    async def finished(self) -> None:
        while not self.is_over:
            await self._sleep_async()
        self._raise_error()

    async def accepted(self) -> None:
        """Wait until the job's grammars have compiled. After that, only running it can fail."""
        while self._compiling and not self.is_over:
            await self._sleep_async()
        self._raise_error()

    def cancel(self, error: Exception | None = None) -> None:
        """Drop what is left of the job. Its reader gets `error`, or else just the end."""
        if not self.is_over:
            self._on_cancel(self.job)
            self._error = self._error or error
            self._is_cancelled = True
            self.wake()

    def wake(self) -> None:
        """Give the reader a round of its loop, whether or not there is anything new."""
        if self._async_reader:
            self._async_reader.wake()
        elif self._wakeups.empty():
            self._wakeups.put(None)

    def update(self, change: Callable[[], None]) -> None:
        """Change the job now or, if it is being read, have the reader do so afterwards.

        The engine must not wait: a signal handler may interrupt that read, and need the engine.
        """
        self._backlog.append(change)
        self._catch_up()

    def on_accepted(self) -> None:
        self._compiling -= 1
        self.wake()

    def on_output(self, is_finished: bool) -> None:
        self._unfinished -= is_finished
        if self._is_streamed or not self._unfinished:
            self.wake()

    @property
    def is_over(self) -> bool:
        return self._is_cancelled or not self._unfinished

    def _read(self) -> list[Delta]:
        with self._lock:
            deltas = self.job.read()
        self._catch_up()
        return deltas

    def _catch_up(self) -> None:
        while self._backlog and self._lock.acquire(blocking=False):
            try:
                while self._backlog:
                    self._backlog.popleft()()
            finally:
                self._lock.release()

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

    def _sleep(self) -> None:
        with suppress(Empty):
            self._wakeups.get(timeout=ROUND_SECONDS)

    def _sleep_async(self) -> Awaitable[None]:
        self._async_reader = self._async_reader or _AsyncReader()
        return self._async_reader.sleep()


class _AsyncReader:
    """Lets a task of the running event loop sleep until any thread wakes it."""

    def __init__(self) -> None:
        import asyncio  # here, so that `LLM` starts without it

        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._wakeup: asyncio.Future[None] = self._loop.create_future()
        self.wake()  # so that the reader looks again, and misses nothing that came before this

    def wake(self) -> None:
        if threading.get_ident() != self._thread:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.wake)
        elif not self._wakeup.done():
            self._wakeup.set_result(None)

    async def sleep(self) -> None:
        try:
            await self._wakeup
        finally:
            self._wakeup = self._loop.create_future()

"""Threads for work that waits for a disk."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    """Starts functions in order, on daemon threads.

    `ThreadPoolExecutor` takes no work once Python exits, which is when an `LLM` saves its pages.
    """

    def __init__(self, name: str, count: int = 1) -> None:
        self._count = count
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._serve, name=f"whimbrel-{name}", daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((work, future))
        return future

    def stop(self) -> None:
        """Let the threads end after the work that they have."""
        for _ in range(self._count):
            self._queue.put(None)

    def _serve(self) -> None:
        while task := self._queue.get():
            try:
                task[1].set_result(task[0]())
            except Exception as error:
                task[1].set_exception(error)
            del task  # or its page would stay in memory until the next

"""Waits that Ctrl-C always ends.

A signal that comes just before a wait begins, or that the system gives to another thread, does not
end that wait, and Python runs its handler only afterwards. So a caller's thread waits in rounds.
"""

from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TypeVar

T = TypeVar("T")

ROUND_SECONDS = 0.1


def next_in(queue: SimpleQueue[T]) -> T:
    while True:
        with suppress(Empty):
            return queue.get(timeout=ROUND_SECONDS)


def result_of(future: Future[T]) -> T:
    while not future.done():
        wait([future], ROUND_SECONDS)
    return future.result()


def join(thread: Thread) -> None:
    while thread.is_alive():
        thread.join(ROUND_SECONDS)

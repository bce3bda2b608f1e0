"""Notices that a rank is gone, whether the others are busy, idle or stuck in a collective."""

import threading
from collections.abc import Callable
from datetime import timedelta

from whimbrel.distributed.rendezvous import Rendezvous

NOTICE_SECONDS = 3  # that the heartbeat may need to say why a collective failed
_BEAT_SECONDS = 1.0
_HOST_TIMEOUT = timedelta(seconds=60)  # a dead process's sockets close; a dead host's never do


class Heartbeat:
    """A thread on which every rank hears from every other once a second, at rank 0's pace."""

    def __init__(self, rendezvous: Rendezvous, on_end: Callable[[bool], None]) -> None:
        """`on_end` is called with True if rank 0 shut down on purpose, and False after a loss."""
        timeout = _HOST_TIMEOUT if rendezvous.spans_hosts else None
        self._comm, self._on_end = rendezvous.gloo("heartbeat", rendezvous.world, timeout), on_end
        self._leaving, self.lost = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._listen, name="heartbeat", daemon=True)
        self._thread.start()

    def leave(self) -> None:
        """Mark the shutdown as intended, and wait for the thread."""
        self._leaving.set()
        if self._thread is not threading.current_thread():
            self._thread.join(5 * _BEAT_SECONDS)

    def _listen(self) -> None:
        comm, over = self._comm, False
        try:
            while not over:
                leaving = comm.rank == 0 and self._leaving.wait(_BEAT_SECONDS)
                over = bool(comm.all_to_all_ints([int(leaving)] * comm.size)[0])
        except RuntimeError:
            if not self._leaving.is_set():
                self.lost.set()
        self._on_end(not self.lost.is_set())

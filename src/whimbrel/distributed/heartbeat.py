"""Notices that a rank is gone, whether the others are busy, idle or stuck in a collective."""

import threading
from collections.abc import Callable
from datetime import timedelta

from whimbrel.distributed.rendezvous import Rendezvous

NOTICE_SECONDS = 3  # that the watch may need to say why a collective failed
_BEAT_SECONDS = 1.0
_SILENCE = timedelta(seconds=60)  # a dead process's sockets close at once; a dead host's never do


class Heartbeat:
    """On a thread, every rank hears from every other once a second. The first sets the pace."""

    def __init__(self, rendezvous: Rendezvous, on_end: Callable[[bool], None]) -> None:
        """`on_end` is told whether the first rank ended things on purpose."""
        timeout = _SILENCE if rendezvous.spans_hosts else None
        self._comm, self._on_end = rendezvous.gloo("watch", rendezvous.world, timeout), on_end
        self._leaving, self.lost = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._listen, name="watch", daemon=True)
        self._thread.start()

    def leave(self) -> None:
        self._leaving.set()
        if self._thread is not threading.current_thread():
            self._thread.join(5 * _BEAT_SECONDS)

    def _listen(self) -> None:
        comm, over = self._comm, False
        try:
            while not over:
                leaving = comm.rank == 0 and self._leaving.wait(_BEAT_SECONDS)
                over = bool(comm.tell_each([int(leaving)] * comm.size)[0])
        except RuntimeError:
            if not self._leaving.is_set():
                self.lost.set()
        self._on_end(not self.lost.is_set())

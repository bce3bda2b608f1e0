"""Tells whether the engine can answer."""

import asyncio
import logging
from collections.abc import Callable

from whimbrel.frontend.process_client import ProcessClient
from whimbrel.server import limits

logger = logging.getLogger(__name__)


class Health:
    """Counts the seconds in which answers were open and the engine gave no sign of life.

    Only the engine resets the count, so clients that give up and come again cannot hide a hang.
    A prefill server's work does not pass through here, so every silent second of it counts.
    """

    def __init__(self, engine: ProcessClient) -> None:
        self._engine = engine
        self._heard = self._silent_seconds = 0
        self.on_hang: Callable[[str], object] = logger.error

    def watch(self) -> None:
        """Look at the engine now, and again every second until it stops."""
        if self._engine.stopped:
            return
        asyncio.get_running_loop().call_later(1, self.watch)
        if self._engine.bytes_received != self._heard:
            self._heard, self._silent_seconds = self._engine.bytes_received, 0
        elif self._engine.open_requests or self._engine.settings.role == "prefill":
            self._silent_seconds += 1
            if self._silent_seconds == limits.HANG_SECONDS:
                self.on_hang(str(self.problem))

    @property
    def problem(self) -> str | None:
        if self._silent_seconds >= limits.HANG_SECONDS and not self._engine.stopped:
            return f"the engine has made no progress for {self._silent_seconds} s of waiting work"
        return self._engine.stopped

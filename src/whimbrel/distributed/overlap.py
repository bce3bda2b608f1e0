"""Runs two forward passes in turns, so that one computes while the other's rows are in flight."""

from collections import deque
from collections.abc import Callable

from greenlet import greenlet


class Interleaver:
    """Runs functions alternately on one thread, switching whenever one calls `pause`.

    It uses greenlets, since a CUDA stream and a recording belong to the thread that made them.
    """

    def __init__(self) -> None:
        self._parent: greenlet | None = None

    def run(self, *works: Callable[[], object]) -> None:
        self._parent, waiting = greenlet.getcurrent(), deque(map(greenlet, works))
        try:
            while waiting:
                waiting[0].switch()
                if not (paused := waiting.popleft()).dead:
                    waiting.append(paused)
        finally:
            self._parent = None

    def pause(self) -> None:
        """Let the next function run. Outside `run`, this does nothing."""
        if self._parent is not None:
            self._parent.switch()

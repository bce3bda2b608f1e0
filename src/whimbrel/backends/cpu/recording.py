"""Records a step's kernel launches, so that C++ can replay them without Python."""

from collections.abc import Callable
from functools import partial
from typing import Any

from whimbrel import _native
from whimbrel.ops.backend import T


class Recorder:
    """Implements `Backend.record` and `Backend.host_callback` for the CPU.

    A recording is a list of native replays, with the host callbacks between them.
    """

    def __init__(self, native: _native.Cpu) -> None:
        self.native = native
        self._pieces: list[Callable[[], object]] | None = None  # of the recording being made

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        pieces = self._pieces = []
        self.native.start_recording()
        try:
            outputs = step()
        finally:
            pieces.append(partial(self.native.replay, self.native.stop_recording()))
            self._pieces = None

        def replay(_keeps_inputs_alive: object = step) -> T:
            for piece in pieces:
                piece()
            return outputs

        return replay

    def host_callback(self, work: Callable[..., object], *tensors: Any) -> None:
        if self._pieces is None:
            work(*tensors)
        else:
            launches = self.native.cut_recording()
            self._pieces += partial(self.native.replay, launches), partial(work, *tensors)

"""Captures a step as CUDA graphs, with the host's callbacks between them."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Graphs:
    """The graphs of one device. They share their scratch memory, since one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None  # which keeps the shared pool alive
        self._parts: list[Callable[[], object]] | None = None  # of the capture under way

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        """Implement `Backend.record`, for a `step` whose sizes are the same in every replay."""
        parts = self._parts = []
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # cuBLAS cannot set itself up during a capture
            self._begin()
            try:
                result = step()
            finally:
                self._end()
                self._parts = None

        def replay() -> T:
            for part in parts:
                part()
            return result

        return replay

    def host_callback(self, work: Callable[..., object], *tensors: Any) -> None:
        if self._parts is None:
            work(*tensors)
            return
        self._end()
        self._parts.append(partial(work, *tensors))
        self._begin()

    def forget(self) -> None:
        self._latest = None

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        pool = self._latest.pool() if self._latest else None
        graph.capture_begin(pool, capture_error_mode="relaxed")
        self._latest = graph

    def _end(self) -> None:
        assert self._latest and self._parts is not None
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it may be empty
            self._latest.capture_end()
        self._parts.append(self._latest.replay)

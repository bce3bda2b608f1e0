"""Captures a step as CUDA graphs, with the host's callbacks between them."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from whimbrel.ops.backend import T


class Graphs:
    """The graphs of one device. They share their scratch memory, since one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest: torch.cuda.CUDAGraph | None = None  # which keeps the shared pool alive
        self._parts: list[Callable[[], object]] | None = None  # of the capture under way
        self.recording: object | None = None  # stands for that capture, and for no other

    @property
    def has_pool(self) -> bool:
        """Whether an earlier capture has left scratch memory for the next."""
        return self._latest is not None

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        """Implement `Backend.record`, for a `step` whose sizes are the same in every replay."""
        parts = self._parts = []
        self.recording = object()
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # cuBLAS cannot set itself up during a capture
            self._begin()
            try:
                result = step()
            finally:
                self._end()
                self._parts = self.recording = None

        def replay() -> T:
            for part in parts:
                part()
            return result

        return replay

    def host_callback(
        self, work: Callable[..., object], *tensors: Any, setup: Callable[[], object] | None = None
    ) -> None:
        """During a capture, `setup` is called now, between graphs and with the GPU to itself."""
        if self._parts is None:
            work(*tensors)
            return
        self._end()
        try:
            self._parts.append(partial(work, *tensors))
            if setup:  # on the capture's stream, which is in no order with the steps'
                torch.cuda.synchronize(self._device)
                setup()
                torch.cuda.current_stream().synchronize()
        finally:
            self._begin()

    def forget(self) -> None:
        self._latest = None

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        pool = self._latest.pool() if self._latest else None
        # A relaxed capture lets Triton load new kernels, so nothing has to run beforehand.
        graph.capture_begin(pool, capture_error_mode="relaxed")
        self._latest = graph

    def _end(self) -> None:
        assert self._latest and self._parts is not None
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it may be empty
            self._latest.capture_end()
        self._parts.append(self._latest.replay)

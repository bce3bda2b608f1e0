"""Moves pages between a GPU and pinned memory, in both directions at once."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from whimbrel.ops.tensor import Array


class PageTransfers:
    """Pages leave on a stream of their own, beside the steps and the pages that arrive.

    One batch is in flight each way, and its memory is held until the next one starts. That one
    waits for it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._leaving: Tensor | None = None
        self._arriving: tuple[torch.cuda.Event, Sequence[Array]] | None = None

    def download(
        self, joined: Tensor, read: Callable[[Tensor], Callable[[], Array]]
    ) -> list[Callable[[], Array]]:
        """Start a `read` of each row, once the work before it is done."""
        main = torch.cuda.current_stream()
        main.wait_stream(self._stream)
        self._leaving = joined
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            return [read(page) for page in joined]

    def upload(self, joined: Tensor, data: Sequence[Array]) -> None:
        """Queue a copy of each array into its row. Only pinned memory lets this return early."""
        if self._arriving:
            self._arriving[0].synchronize()
        for page, array in zip(joined, data, strict=True):
            page.copy_(torch.from_numpy(array), non_blocking=True)
        self._arriving = torch.cuda.current_stream().record_event(), data

    def finish(self) -> None:
        """Wait for the batches in flight, and let go of their memory."""
        if self._leaving is not None:
            self._stream.synchronize()
        if self._arriving:
            self._arriving[0].synchronize()
        self._leaving = self._arriving = None

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

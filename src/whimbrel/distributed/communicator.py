"""The interface of collectives on PyTorch's tensors, and its implementation over NCCL."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor


class Communicator(ABC):
    """The collectives of one set of ranks. All of them call each method, in the same order."""

    def __init__(self, backend: Any) -> None:
        """`backend` is one of `torch.distributed`'s."""
        self._backend = backend
        self.rank: int = backend.rank()
        self.size: int = backend.size()

    @abstractmethod
    def all_reduce(self, x: Tensor) -> None:
        """Sum `x` over all ranks, in place. Every rank gets the same bits."""

    @abstractmethod
    def broadcast(self, x: Tensor) -> None:
        """Overwrite the contiguous `x` with rank 0's."""

    @abstractmethod
    def all_gather(self, x: Tensor) -> Tensor:
        """Concatenate all ranks' `x`: `[rows, …]` → `[size · rows, …]`."""

    @abstractmethod
    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sum `[size · rows, …]` over all ranks, and return this rank's block `[rows, …]`."""

    @abstractmethod
    def all_to_all(
        self, x: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Callable[[], Tensor]:
        """Start sending `sent[r]` rows to each rank `r`. The result waits for the received rows."""

    def abort(self) -> None:  # noqa: B027 (Gloo notices by itself)
        """Fail whatever is waiting for a rank that is gone."""


class NcclCommunicator(Communicator):
    """Collectives between GPUs, which a CUDA graph can record."""

    def all_reduce(self, x: Tensor) -> None:
        self._backend.allreduce([x]).wait()

    def broadcast(self, x: Tensor) -> None:
        self._backend.broadcast(x, 0).wait()

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        self._backend._allgather_base(out, x.contiguous()).wait()
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        self._backend._reduce_scatter_base(out, x.contiguous()).wait()
        return out

    def all_to_all(
        self, x: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Callable[[], Tensor]:
        out = x.new_empty(sum(received), *x.shape[1:])
        work = self._backend.alltoall_base(out, x.contiguous(), list(received), list(sent))

        def wait() -> Tensor:
            work.wait()
            return out

        return wait

    def abort(self) -> None:
        # This frees the waiters at once, but returns only when every graph that uses it is gone.
        with suppress(RuntimeError):  # some Pythons start no thread while they exit
            threading.Thread(target=self._backend.abort, daemon=True).start()

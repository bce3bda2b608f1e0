"""The collectives of one set of ranks, on PyTorch's tensors, and their form over NCCL."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor


class Communicator(ABC):
    def __init__(self, backend: Any) -> None:
        """`backend` is one of `torch.distributed`'s."""
        self._backend = backend
        self.rank: int = backend.rank()
        self.size: int = backend.size()

    @abstractmethod
    def all_reduce(self, x: Tensor) -> None:
        """In place. Every rank gets the same bits."""

    @abstractmethod
    def broadcast(self, x: Tensor) -> None:
        """From the first rank, in place. `x` is contiguous."""

    @abstractmethod
    def all_gather(self, x: Tensor) -> Tensor:
        """`[rows, …]` → `[size · rows, …]`."""

    @abstractmethod
    def reduce_scatter(self, x: Tensor) -> Tensor:
        """`[size · rows, …]` → the sum of everyone's block for this rank, `[rows, …]`."""

    @abstractmethod
    def all_to_all(
        self, x: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Callable[[], Tensor]:
        """Start sending so many rows to each rank. The function waits for those that come."""

    def abort(self) -> None:  # noqa: B027 (Gloo notices by itself)
        """Fail whatever is waiting for a rank that is gone."""


class NcclCommunicator(Communicator):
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

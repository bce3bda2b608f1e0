"""The interface of collectives on PyTorch's tensors, and its implementation over NCCL."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

SMALL_BYTES = 2**16
"""Sending so many bytes takes less time than another exchange."""


def sum_in_order(terms: Tensor) -> Tensor:
    """`[ranks, …]` → `[…]`, with floats in float32. `Tensor.sum` takes an order by the shape."""
    total = terms[0].to(torch.float32 if terms.is_floating_point() else terms.dtype, copy=True)
    for term in terms[1:]:
        total += term
    return total


class Communicator(ABC):
    """The collectives of one set of ranks. All of them call each method, in the same order."""

    def __init__(self, backend: Any) -> None:
        """`backend` is one of `torch.distributed`'s."""
        self._backend = backend
        self.rank: int = backend.rank()
        self.size: int = backend.size()

    def all_reduce(self, x: Tensor) -> None:
        """Sum `x` over all ranks, in place and in their order. Every rank gets the same bits."""
        if x.nbytes <= SMALL_BYTES:
            x.copy_(sum_in_order(self.all_gather(x[None])))
        else:
            flat = torch.nn.functional.pad(x.flatten(), (0, -x.numel() % self.size))
            x.copy_(self.all_gather(self.reduce_scatter(flat))[: x.numel()].view_as(x))

    @abstractmethod
    def broadcast(self, x: Tensor) -> None:
        """Overwrite the contiguous `x` with rank 0's."""

    @abstractmethod
    def all_gather(self, x: Tensor) -> Tensor:
        """Concatenate all ranks' `x`: `[rows, …]` → `[size · rows, …]`."""

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sum `[size · rows, …]` over all ranks, and return this rank's block `[rows, …]`."""
        each = [len(x) // self.size] * self.size
        terms = self.all_to_all(x, each, each)()
        return sum_in_order(terms.view(self.size, each[0], *x.shape[1:])).to(x.dtype)

    @abstractmethod
    def all_to_all(
        self, x: Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> Callable[[], Tensor]:
        """Start sending `sent[r]` rows to each rank `r`. The result waits for the received rows."""

    def abort(self) -> None:  # noqa: B027 (Gloo notices by itself)
        """Fail whatever is waiting for a rank that is gone."""


class NcclCommunicator(Communicator):
    """Collectives between GPUs, which a CUDA graph can record."""

    def __init__(self, backend: Any, *, deterministic: bool) -> None:
        super().__init__(backend)
        # NCCL's own sums add a value's terms in an order that depends on its place in the tensor.
        self._in_order = deterministic and self.size > 2

    def all_reduce(self, x: Tensor) -> None:
        if self._in_order:
            super().all_reduce(x)
        else:
            self._backend.allreduce([x]).wait()

    def broadcast(self, x: Tensor) -> None:
        self._backend.broadcast(x, 0).wait()

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        self._backend._allgather_base(out, x.contiguous()).wait()
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        if self._in_order:
            return super().reduce_scatter(x)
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

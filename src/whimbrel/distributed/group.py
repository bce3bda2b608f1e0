"""The implementation of `Group` for several processes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn.functional import pad

from whimbrel.distributed.communicator import Communicator
from whimbrel.distributed.gloo import GlooCommunicator
from whimbrel.distributed.ranks import Group, Place
from whimbrel.ops.backend import Backend
from whimbrel.ops.tensor import Tensor


def as_torch(x: Tensor) -> torch.Tensor:
    """View a host array or a device tensor as a PyTorch tensor, without copying."""
    view: torch.Tensor = torch.from_numpy(x) if isinstance(x, np.ndarray) else x
    return view


class ProcessGroup(Group):
    """A group whose methods run collectives, in order with the back end's ops."""

    def __init__(self, ops: Backend, comm: Communicator, hosts: GlooCommunicator) -> None:
        """`comm` carries tensors, and `hosts` carries integers between hosts."""
        self.ops, self.comm, self.hosts = ops, comm, hosts
        self.place = Place(comm.rank, comm.size)

    def run(self, work: Callable[..., object], *tensors: Tensor) -> None:
        """Run PyTorch code among the ops. A CUDA graph records it, unless it uses Gloo."""
        views = map(as_torch, tensors)
        if isinstance(self.comm, GlooCommunicator):
            self.ops.host_callback(work, *views)
        else:
            work(*views)

    def sum(self, x: Tensor) -> Tensor:
        if x.shape[0]:
            self.run(self.comm.all_reduce, x)
        return x

    def join(self, x: Tensor, width: int, unit: int = 1) -> Tensor:
        spans = [Place(rank, self.comm.size).span(width, unit) for rank in range(self.comm.size)]

        def work(own: torch.Tensor, out: torch.Tensor) -> None:
            blocks = self.comm.all_gather(pad(own, (0, spans[0].stop - own.shape[1])))
            for span, block in zip(spans, blocks.split(len(own)), strict=True):
                out[:, span] = block[:, : span.stop - span.start]

        out = self.ops.tensor.scratch(x.shape[0], width, _dtype_name(x))
        if x.shape[0]:
            self.run(work, x, out)
        return out

    def broadcast(self, x: Tensor) -> None:
        if x.shape[0]:
            self.run(self.comm.broadcast, x)

    def look_up(self, ids: Tensor, span: slice, find: Callable[[Tensor], Tensor]) -> Tensor:
        def count_from_start(given: torch.Tensor, own: torch.Tensor) -> None:
            torch.sub(given.clamp(span.start, span.stop - 1), span.start, out=own)

        def clear_others(given: torch.Tensor, rows: torch.Tensor) -> None:
            rows.masked_fill_(((given < span.start) | (given >= span.stop))[:, None], 0)

        if not ids.shape[0]:
            return find(ids)
        own = self.ops.tensor.scratch(1, ids.shape[0], np.int32)[0]
        self.run(count_from_start, ids, own)
        rows = find(own)
        self.run(clear_others, ids, rows)
        return self.sum(rows)

    def within(self, ids: Tensor, span: slice) -> Tensor:
        def work(given: torch.Tensor, own: torch.Tensor) -> None:
            torch.sub(given, span.start, out=own)
            own.masked_fill_((given < span.start) | (given >= span.stop), -1)

        own = self.ops.tensor.scratch(ids.shape[0], ids.shape[1], np.int32)
        self.run(work, ids, own)
        return own

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        return self.hosts.all_gather(torch.tensor([numbers], dtype=torch.int64)).tolist()

    def abort(self) -> None:
        """Fail whatever is waiting for a rank that is gone."""
        self.comm.abort()


def _dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")

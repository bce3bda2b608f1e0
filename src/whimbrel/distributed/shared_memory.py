"""A group of CPU ranks on one host, whose sums go through shared memory."""

import logging
import mmap
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from whimbrel import _native
from whimbrel.backends.cpu import CpuBackend
from whimbrel.distributed.gloo import GlooCommunicator
from whimbrel.distributed.group import ProcessGroup
from whimbrel.ops.tensor import Tensor

logger = logging.getLogger(__name__)

_FOLDER = "/dev/shm"


class SharedMemoryGroup(ProcessGroup):
    """Its sums are kernels, so a recording runs through them. The other collectives use Gloo."""

    def __init__(
        self, ops: CpuBackend, comm: GlooCommunicator, hosts: GlooCommunicator, memory: mmap.mmap
    ) -> None:
        super().__init__(ops, comm, hosts)
        self._native = ops.native
        self._shared = _native.SharedSum(np.frombuffer(memory, np.uint8), *self.place)

    def sum(self, x: Tensor) -> Tensor:
        self._native.all_reduce(x, self._shared)
        return x

    def abort(self) -> None:
        self._shared.abort()


def group_on_host(ops: CpuBackend, comm: GlooCommunicator, hosts: GlooCommunicator) -> ProcessGroup:
    """Join the ranks of `comm`, which all call this. Their file is gone once all have mapped it."""
    size, path = comm.size * _native.SHARED_SUM_BYTES, b""
    with ExitStack() as stack:
        if comm.rank == 0:
            try:
                file = stack.enter_context(tempfile.NamedTemporaryFile(dir=_FOLDER))
                os.posix_fallocate(file.fileno(), 0, size)  # or a full folder would raise SIGBUS
                path = os.fsencode(file.name)
            except OSError as error:
                logger.warning("ranks add up over sockets, which is slower: %s: %s", _FOLDER, error)
        if not (path := comm.broadcast_bytes(path)):
            return ProcessGroup(ops, comm, hosts)
        with Path(os.fsdecode(path)).open("r+b") as opened:
            memory = mmap.mmap(opened.fileno(), size)
        comm.all_to_all_ints([0] * comm.size)
    return SharedMemoryGroup(ops, comm, hosts, memory)

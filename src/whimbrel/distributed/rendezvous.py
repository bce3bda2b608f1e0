"""Connects ranks through a key-value store: rank 0's on loopback, or that of `torchrun`."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, Self

import torch
import torch.distributed as dist

from whimbrel.core.errors import SettingsError
from whimbrel.distributed.communicator import NcclCommunicator
from whimbrel.distributed.gloo import GlooCommunicator
from whimbrel.distributed.ranks import Place

_LOOPBACK = "127.0.0.1"
_START_TIMEOUT = timedelta(minutes=30)  # other hosts may still be downloading the model
_CONNECT_TIMEOUT = timedelta(minutes=2)  # once all are known to be there
_FOREVER = timedelta(days=3650)  # idle ranks wait in a collective; `Heartbeat` finds dead ones


@dataclass(frozen=True)
class Rendezvous:
    """One rank's connection to the store, from which it makes its communicators."""

    store: Any
    world: Place
    host: Place  # among the ranks of this host
    address: str = _LOOPBACK  # that this rank listens on

    @classmethod
    def open(cls, size: int) -> Self:
        """On rank 0, start a store on loopback. By default it would listen on every interface."""
        listener = socket.create_server((_LOOPBACK, 0))
        port, descriptor = listener.getsockname()[1], listener.detach()
        store = dist.TCPStore(
            _LOOPBACK, port, size, True, _START_TIMEOUT, False, master_listen_fd=descriptor
        )
        return cls(store, Place(0, size), Place(0, size))

    @classmethod
    def connect(cls, port: int, place: Place) -> Self:
        return cls(dist.TCPStore(_LOOPBACK, port, place.size, False, _START_TIMEOUT), place, place)

    @classmethod
    def of_torchrun(cls, size: int) -> Self:
        if (started := int(os.environ["WORLD_SIZE"])) != size:
            raise SettingsError(f"tp is {size}, but torchrun has started {started} ranks")
        store, rank, _ = next(dist.rendezvous("env://", timeout=_START_TIMEOUT))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        host = Place(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
        address = _LOOPBACK if host.size == size else _address_toward(os.environ["MASTER_ADDR"])
        return cls(dist.PrefixStore(f"whimbrel/{attempt}", store), Place(rank, size), host, address)

    @property
    def spans_hosts(self) -> bool:
        return self.host.size < self.world.size

    def arrive(self) -> bool:
        """On any other rank, wait for rank 0 to `begin` (True) or `cancel` (False)."""
        self.store.set(f"here/{self.world.at}", self.address)
        return bool(self.store.get("go") == b"yes")

    def begin(self) -> bool:
        """On rank 0, let the others go on if all have arrived, and return whether they have."""
        keys = [f"here/{rank}" for rank in range(1, self.world.size)]
        if not self.store.check(keys):
            return False
        addresses = {self.address, *(self.store.get(key).decode() for key in keys)}
        kinds = {ip_address(address).is_loopback for address in addresses}
        if len(kinds) > 1 and "GLOO_SOCKET_IFNAME" not in os.environ:
            raise SettingsError(
                "the master's name leads to loopback on some hosts only: give torchrun its IP "
                "address, or set GLOO_SOCKET_IFNAME"
            )
        self.store.set("go", "yes")
        return True

    def cancel(self) -> None:
        """On rank 0, tell the ranks that still wait to exit."""
        self.store.compare_set("go", "", "no")

    def report_error(self, reason: str) -> None:
        """Store the reason why this rank ends, unless another rank has stored one."""
        with suppress(RuntimeError):  # the store may be gone
            self.store.compare_set("error", "", f"rank {self.world.at}: {reason}")

    def reported_error(self) -> str | None:
        with suppress(RuntimeError):
            if self.store.check(["error"]):
                return str(self.store.get("error").decode())
        return None

    def gloo(self, name: str, place: Place, timeout: timedelta | None = None) -> GlooCommunicator:
        """Make a Gloo communicator. This returns once all its ranks have asked for `name`."""
        gloo: Any = dist.ProcessGroupGloo
        interface = os.environ.get("GLOO_SOCKET_IFNAME") if self.spans_hosts else None
        where = {"interface": interface.split(",")[0]} if interface else {"hostname": self.address}
        options = gloo._Options()
        options._threads, options._timeout = 1, _CONNECT_TIMEOUT
        with _starting_batch_threads():
            options._devices = [gloo.create_device(**where)]
        return GlooCommunicator(
            gloo(dist.PrefixStore(name, self.store), *place, options), timeout or _FOREVER
        )

    def nccl(self, name: str, place: Place, *, deterministic: bool) -> NcclCommunicator:
        if not self.spans_hosts:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = _START_TIMEOUT
        backend = nccl(dist.PrefixStore(name, self.store), *place, options)
        comm = NcclCommunicator(backend, deterministic=deterministic)
        # NCCL connects on first use, which must not be in a graph.
        words = torch.zeros(place.size, device="cuda")
        comm.all_reduce(words)
        comm.all_to_all(words, [1] * place.size, [1] * place.size)()
        return comm


@contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads started here do not take the core from another when they wake.

    Gloo's socket thread spins on a lock that the caller holds while sending. If it took the
    caller's core, every collective would last a time slice: 2 ms, in place of 0.15.
    """
    if not hasattr(os, "SCHED_BATCH"):  # only Linux has it
        yield
        return
    policy = os.sched_getscheduler(0), os.sched_getparam(0)
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, *policy)


def _address_toward(host: str) -> str:
    """The local address that has a route to `host`. Connecting a UDP socket sends nothing."""
    try:
        family, *_, target = min(socket.getaddrinfo(host, 9))  # IPv4 first
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise SettingsError(f"there is no route to MASTER_ADDR {host}: {error}") from error

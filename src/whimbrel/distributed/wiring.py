"""Builds one rank's groups and transports from the flags."""

import logging
from dataclasses import replace
from functools import partial

import torch

from whimbrel.backends.cpu import CpuBackend
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.gloo import GlooCommunicator
from whimbrel.distributed.group import ProcessGroup
from whimbrel.distributed.overlap import Interleaver
from whimbrel.distributed.ranks import Group, Place, Ranks, Transport
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.distributed.shared_memory import group_on_host
from whimbrel.distributed.transports import AllToAll, Gather
from whimbrel.ops.backend import Backend
from whimbrel.ops.host import HostBackend

logger = logging.getLogger(__name__)


def connect_ranks(
    rendezvous: Rendezvous, hosts: GlooCommunicator, ops: Backend, settings: EngineSettings
) -> tuple[Ranks, list[ProcessGroup]]:
    """Return this rank's `Ranks`, and the groups in it to abort. `hosts` joins all ranks."""
    on_gpu = not isinstance(ops, HostBackend)
    neighbours = -(-rendezvous.host.size // (torch.cuda.device_count() if on_gpu else 1))
    crowded = hosts.all_gather(torch.tensor([neighbours])).max() > 1
    if on_gpu and crowded:
        logger.warning("ranks share a GPU, so their tensors go through the host, which is slow")
    nccl = partial(rendezvous.nccl, deterministic=settings.deterministic)
    connect = nccl if on_gpu and not crowded else rendezvous.gloo

    def join(name: str, place: Place, hosts: GlooCommunicator) -> ProcessGroup:
        if isinstance(ops, CpuBackend) and not rendezvous.spans_hosts:
            return group_on_host(ops, rendezvous.gloo(name, place), hosts)
        return ProcessGroup(ops, connect(name, place), hosts)

    world = join("world", rendezvous.world, hosts)
    ranks = Ranks(world, world, Transport(world), Transport(world), settings.ep, neighbours)
    if settings.dp == 1:
        return ranks, [world]

    size = settings.tp // settings.dp  # of a replica
    name, place = f"replica{hosts.rank // size}", Place(hosts.rank % size, size)
    own = join(name, place, rendezvous.gloo(f"{name}/hosts", place)) if size > 1 else None
    replica, comm = own or Group(), own.comm if own else None
    gather, interleaver = Gather(world, comm), Interleaver()
    experts = AllToAll(world, comm, settings.ep, interleaver.pause) if settings.ep > 1 else gather
    interleave = interleaver.run if settings.two_batch_overlap else None
    ranks = replace(ranks, replica=replica, mlp=gather, experts=experts, interleave=interleave)
    return ranks, [world, own] if own else [world]

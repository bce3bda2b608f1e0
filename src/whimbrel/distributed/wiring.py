"""From the flags to the groups and transports of one rank."""

import logging
from dataclasses import replace

import torch

from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.communicator import Communicator
from whimbrel.distributed.gloo import GlooCommunicator
from whimbrel.distributed.group import ProcessGroup
from whimbrel.distributed.overlap import Turns
from whimbrel.distributed.ranks import Group, Place, Ranks, Transport
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.distributed.transports import AllToAll, Gather
from whimbrel.ops.backend import Backend
from whimbrel.ops.host import HostBackend

logger = logging.getLogger(__name__)


def wire(
    rendezvous: Rendezvous, hosts: GlooCommunicator, ops: Backend, settings: EngineSettings
) -> tuple[Ranks, list[Communicator]]:
    """With the links that carry tensors. `hosts` joins all ranks, over Gloo."""
    on_gpu = not isinstance(ops, HostBackend)
    neighbours = -(-rendezvous.host.size // (torch.cuda.device_count() if on_gpu else 1))
    crowded = hosts.all_gather(torch.tensor([neighbours])).max() > 1
    if on_gpu and crowded:
        logger.warning("ranks share a GPU, so their tensors go through the host, which is slow")
    connect = rendezvous.nccl if on_gpu and not crowded else rendezvous.gloo

    world = ProcessGroup(ops, connect("world", rendezvous.world), hosts)
    ranks = Ranks(world, world, Transport(world), Transport(world), settings.ep, neighbours)
    if settings.dp == 1:
        return ranks, [world.comm]

    mates = settings.tp // settings.dp
    name, place = f"replica{hosts.rank // mates}", Place(hosts.rank % mates, mates)
    comm = connect(name, place) if mates > 1 else None
    replica = ProcessGroup(ops, comm, rendezvous.gloo(f"{name}/hosts", place)) if comm else Group()
    gather, turns = Gather(world, comm), Turns()
    experts = AllToAll(world, comm, settings.ep, turns.pause) if settings.ep > 1 else gather
    alternate = turns.run if settings.two_batch_overlap else None
    ranks = replace(ranks, replica=replica, mlp=gather, experts=experts, alternate=alternate)
    return ranks, [world.comm, comm] if comm else [world.comm]

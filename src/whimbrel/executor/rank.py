"""One of several ranks. All run the same engine, and get the same input before each step.

The ranks of a replica schedule alike, since they get the same requests and sampled tokens.
"""

import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import version

import msgspec
import numpy as np
import torch

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.adapters import AdapterWeights
from whimbrel.core.changes import Change, Status, Update
from whimbrel.core.errors import SettingsError
from whimbrel.core.request import EngineOutput, Request, SchedulerStats
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.group import ProcessGroup
from whimbrel.distributed.placement import Placement
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.distributed.wiring import connect_ranks
from whimbrel.engine.engine import Engine
from whimbrel.executor.messages import pixels_once, pixels_shared
from whimbrel.loader.device import open_backend
from whimbrel.ops.tensor import Array, on_host


class RankInput(msgspec.Struct, array_like=True):
    """What rank 0 broadcasts before a step."""

    adds: list[tuple[int, int, Request]] = []  # each after its replica and its job
    cancels: list[int] = []
    masks: dict[int, bytes] = {}  # by request id: the allowed tokens, where they have changed
    adapters: list[tuple[bytes, AdapterWeights | None]] = []  # for `Engine.share_adapter`
    # These two go by rank 0's clock.
    holds: dict[int, bool] = {}  # by request id
    prefill_limit: tuple[int, bool] | None = None  # for `Engine.limit_prefill`, if it has changed
    change: Change | None = None  # which comes alone; each tensor is its type and its shape
    save: tuple[bool] | None = None  # for `Engine.save`, in place of a step
    warm_up: bool = False  # in place of a step too

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))

    def changed(self, change: Callable[[list[Request]], list[Request]]) -> "RankInput":
        """The same input, with `change` applied to its requests."""
        requests = change([request for _, _, request in self.adds])
        adds = [(*add[:2], it) for add, it in zip(self.adds, requests, strict=True)]
        return msgspec.structs.replace(self, adds=adds)


class RankOutput(msgspec.Struct, array_like=True):
    """What one step produced in one replica."""

    outputs: list[EngineOutput]
    stats: SchedulerStats
    busy: bool
    prefill_tokens: int = 0


def _described(tensor: Array | torch.Tensor) -> tuple[str, list[int]]:
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape)


class _RemoteConstraint:
    """Holds the latest mask of a constraint that rank 0 runs."""

    mask: bytes

    def allowed(self) -> Array:
        return np.frombuffer(self.mask, np.int32)

    def accept(self, token: int) -> None:
        pass


class Rank:
    """One rank's engine, its cores, and its connections to the other ranks."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        on_group: Callable[[ProcessGroup], None] = lambda _: None,
    ) -> None:
        torch.set_num_threads(1)  # its pool would spin beside ours
        self._placement, self._replicas = Placement(rendezvous.host), settings.dp
        replica_size = settings.tp // settings.dp
        self._replica, self._rank_in_replica = divmod(rendezvous.world.at, replica_size)
        self._constraints: dict[int, _RemoteConstraint] = {}
        with self._placement.held():
            self._hosts = rendezvous.gloo("hosts", rendezvous.world)
            own = replace(settings, threads=settings.threads or self._placement.threads)
            ops = open_backend(own, checkpoint, rendezvous.host.at)
            self._check_alike(settings, checkpoint, ops.hardware)
            ranks, groups = connect_ranks(rendezvous, self._hosts, ops, settings)
            for group in groups:
                on_group(group)
            self.engine = Engine(checkpoint, settings, ops, ranks)

    def step(self, rank_input: RankInput | None = None) -> list[RankOutput]:
        """Run one step. Rank 0 passes `rank_input`, and gets back each replica's output."""
        with self._placement.held():
            if data := self._hosts.broadcast_bytes(
                msgspec.msgpack.encode(rank_input.changed(pixels_once)) if rank_input else b""
            ):
                rank_input = msgspec.msgpack.decode(data, type=RankInput)
                if rank_input.change:
                    self._follow(rank_input.change)
                    return []
                if rank_input.save:
                    self.engine.save(*rank_input.save)
                    return []
                if rank_input.warm_up:
                    self.engine.warm_up()
                    return []
                self._handle(rank_input.changed(pixels_shared))
            engine = self.engine
            result = RankOutput(engine.step(), engine.load(), engine.busy, engine.prefill_tokens)
            for output in result.outputs if self._constraints else ():
                if output.finish_reason:
                    self._constraints.pop(output.request_id, None)
            if self._replicas == 1:
                return [result]
            own = b"" if self._rank_in_replica else msgspec.msgpack.encode(result)
            reports = self._hosts.gather_bytes(own)
            return [msgspec.msgpack.decode(report, type=RankOutput) for report in reports]

    def change(self, change: Change) -> Status:
        """On rank 0, make a change on all ranks. They take it in place of a step."""
        sent, arrays = change, []
        if isinstance(change, Update):
            tensors = {name: _described(each) for name, each in change.tensors.items()}
            sent = msgspec.structs.replace(change, tensors=tensors)
            arrays = list(change.tensors.values())
        with self._placement.held():
            self._hosts.broadcast_bytes(msgspec.msgpack.encode(RankInput(change=sent)))
            for array in arrays:
                self._hosts.broadcast_bytes(on_host(array).tobytes())
            return self.engine.changes.run(change, self._first_of_all)

    def save(self, closing: bool) -> bool:
        """On rank 0, call `Engine.save` on all ranks, which do so in place of a step."""
        with self._placement.held():
            self._hosts.broadcast_bytes(msgspec.msgpack.encode(RankInput(save=(closing,))))
            return self.engine.save(closing)

    def warm_up(self) -> None:
        """On rank 0, warm up all ranks."""
        with self._placement.held():
            self._hosts.broadcast_bytes(msgspec.msgpack.encode(RankInput(warm_up=True)))
            self.engine.warm_up()

    def _follow(self, change: Change) -> None:
        if isinstance(change, Update):
            for name, (dtype, shape) in change.tensors.items():
                data = self._hosts.broadcast_bytes()
                change.tensors[name] = np.frombuffer(data, dtype).reshape(shape)
        self.engine.changes.run(change, self._first_of_all)

    def _first_of_all(self, text: str) -> str:
        """The first rank's `text` that is not empty."""
        texts = map(msgspec.msgpack.decode, self._hosts.gather_bytes(msgspec.msgpack.encode(text)))
        first = msgspec.msgpack.encode(next(filter(None, texts), ""))
        return msgspec.msgpack.decode(self._hosts.broadcast_bytes(first), type=str)

    def _handle(self, rank_input: RankInput) -> None:
        for digest, weights in rank_input.adapters:
            self.engine.share_adapter(digest, weights)
        for replica, job, request in rank_input.adds:
            if replica == self._replica:
                if request.id in rank_input.masks:
                    self._constraints[request.id] = _RemoteConstraint()
                self.engine.add(request, self._constraints.get(request.id), job)
        for request_id in rank_input.masks.keys() & self._constraints.keys():
            self._constraints[request_id].mask = rank_input.masks[request_id]
        for request_id, is_held in rank_input.holds.items():
            self.engine.hold(request_id, is_held)
        if rank_input.prefill_limit:
            self.engine.limit_prefill(*rank_input.prefill_limit)
        for request_id in rank_input.cancels:
            self.engine.cancel(request_id)
            self._constraints.pop(request_id, None)

    def _check_alike(self, settings: EngineSettings, checkpoint: Checkpoint, hardware: str) -> None:
        """Refuse a rank that differs from rank 0, since all must compute the same bits."""
        config = zlib.crc32(msgspec.json.encode(checkpoint.config, order="sorted"))
        facts = asdict(settings) | {"hardware": hardware, "threads": None}
        facts |= {"Whimbrel's version": version("whimbrel"), "the config's checksum": config}
        if settings.speculative not in (None, "ngram", "mtp"):
            facts["speculative"] = "a draft"  # whose path may differ
        first = msgspec.msgpack.decode(self._hosts.broadcast_bytes(msgspec.msgpack.encode(facts)))
        for name, value in facts.items():
            if first.get(name) != value:
                raise SettingsError(f"{name} is {value} here, but {first.get(name)} on rank 0")

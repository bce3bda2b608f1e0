"""Rank 0 of several ranks, which the engine loop uses as if it were one engine."""

import logging
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import astuple, replace
from numbers import Integral, Real
from typing import Any

import msgspec
import torch

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.adapters import AdapterWeights
from whimbrel.core.changes import Change, Status
from whimbrel.core.errors import RequestError
from whimbrel.core.logs import LogSettings
from whimbrel.core.request import EngineOutput, Request, SchedulerStats
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.engine.constraints import Constraint
from whimbrel.executor.messages import Start
from whimbrel.executor.rank import Rank, RankInput, RankOutput
from whimbrel.executor.rank_processes import RankProcesses
from whimbrel.executor.router import Router


class Leader:
    """Routes requests to replicas, and steps all ranks together. It has `Engine`'s methods.

    Without a `rendezvous`, it starts the other ranks itself. Constraints stay here, and only their
    masks go to the other ranks.
    """

    def __init__(
        self,
        model: str,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        rendezvous: Rendezvous | None,
        on_loss: Callable[[str], object] | None,
    ) -> None:
        processes = RankProcesses(rendezvous or Rendezvous.open(settings.tp), on_loss)
        self._processes = processes
        self.shutdown = weakref.finalize(self, processes.shutdown)
        with ExitStack() as undo, processes.ending_all_on_error():
            undo.callback(torch.set_num_threads, torch.get_num_threads())  # which a rank sets
            if not rendezvous:
                logs = LogSettings(logging.WARNING, LogSettings.current().as_json)
                processes.spawn(Start(model, settings, logs))
            processes.wait_for_all()
            self._rank = Rank(processes.rendezvous, checkpoint, settings, processes.abort_on_loss)
            self._undo = undo.pop_all()
        engine = self._rank.engine
        self.ops, self.limits, self.capacity = engine.ops, engine.limits, engine.capacity
        self._router = Router(settings.dp, self.capacity, prefix_cache=settings.prefix_cache)
        self._replicas = [RankOutput([], engine.load(), False)] * settings.dp
        self._rank_input, self.status = RankInput(), engine.status
        self._saves = settings.cache_dir is not None
        self._constraints: dict[int, Constraint] = {}
        self._unsent: set[int] = set()  # requests whose next mask the other ranks lack
        self._held: set[int] = set()
        self._prefill_limit = self.capacity.step_tokens
        self._sent_limit = self._prefill_limit, False

    @property
    def busy(self) -> bool:
        has_news = self._rank_input.adds or self._rank_input.cancels
        return bool(has_news) or any(replica.busy for replica in self._replicas)

    @property
    def prefill_tokens(self) -> int:
        return max(replica.prefill_tokens for replica in self._replicas)

    def load(self) -> SchedulerStats:
        counts = zip(*(astuple(each.stats) for each in self._replicas), strict=True)
        return SchedulerStats(*map(sum, counts))

    def add(self, request: Request, constraint: Constraint | None = None, job: int = 0) -> None:
        self.limits.check(request.prompt, request.params, request.encoder_input)
        if request.id in self._router:
            raise ValueError(f"request id {request.id} is in use")
        request = _in_plain_types(request)
        self._rank_input.adds.append((self._router.place(request), job, request))
        if constraint is not None:
            self._constraints[request.id] = constraint
            self._rank_input.masks[request.id] = constraint.allowed().tobytes()

    def change(self, change: Change) -> Status:
        with self._processes.ending_all_on_error():
            self.status = self._rank.change(change)
        return self.status

    def warm_up(self) -> None:
        with self._processes.ending_all_on_error():
            self._rank.warm_up()

    def save(self, closing: bool = False) -> bool:
        if not self._saves:
            return False
        with self._processes.ending_all_on_error():
            return self._rank.save(closing)

    def share_adapter(self, digest: bytes, weights: AdapterWeights | None) -> None:
        self._rank_input.adapters.append((digest, weights))

    def cancel(self, request_id: int) -> None:
        if request_id in self._router:
            self._forget(request_id)
            self._rank_input.cancels.append(request_id)

    def hold(self, request_id: int, is_held: bool) -> None:
        self._rank_input.holds[request_id] = is_held
        (self._held.add if is_held else self._held.discard)(request_id)

    def limit_prefill(self, tokens: int) -> None:
        self._prefill_limit = tokens

    def step(self) -> list[EngineOutput]:
        """Run one step on every rank. If this raises, the ranks have ended."""
        for request_id in self._unsent - self._held:
            self._rank_input.masks[request_id] = self._constraints[request_id].allowed().tobytes()
        self._unsent &= self._held
        replicas_decode = len(self._replicas) > 1 and any(each.outputs for each in self._replicas)
        if (limit := (self._prefill_limit, replicas_decode)) != self._sent_limit:
            self._rank_input.prefill_limit = self._sent_limit = limit
        with self._processes.ending_all_on_error():
            rank_input, self._rank_input = self._rank_input, RankInput()
            self._replicas = self._rank.step(rank_input)
        outputs = [output for replica in self._replicas for output in replica.outputs]
        for output in outputs:
            self._router.record(output)
            if output.finish_reason:
                self._forget(output.request_id)
            elif constraint := self._constraints.get(output.request_id):
                constraint.accept(output.tokens[-1])
                self._unsent.add(output.request_id)
        return outputs

    def close(self) -> None:
        self._rank.engine.close()
        self.shutdown()
        self._undo.close()

    def _forget(self, request_id: int) -> None:
        self._router.release(request_id)
        self._constraints.pop(request_id, None)
        self._unsent.discard(request_id)
        self._held.discard(request_id)


def _in_plain_types(request: Request) -> Request:
    """Convert NumPy's numbers, ranges and the like, so that packing cannot fail in a step."""

    def plain(value: Any) -> object:
        if isinstance(value, Real):
            return int(value) if isinstance(value, Integral) else float(value)
        return dict(value) if isinstance(value, Mapping) else list(value)

    params = replace(request.params, ignore_eos=bool(request.params.ignore_eos), stop=None)
    try:
        data = msgspec.msgpack.encode(replace(request, params=params, media=()), enc_hook=plain)
        return replace(
            msgspec.msgpack.decode(data, type=Request, strict=False), media=request.media
        )
    except (msgspec.MsgspecError, OverflowError, TypeError) as error:
        message = f"the request cannot be sent to the other ranks: {error}"
        raise RequestError(message, "sampling_params") from error

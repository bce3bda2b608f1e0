"""The first of several ranks, which looks like one engine to whoever drives it."""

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
from whimbrel.core.errors import RequestError
from whimbrel.core.request import EngineOutput, Request, SchedulerStats
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.meeting import Meeting
from whimbrel.engine.constraints import Constraint
from whimbrel.engine.crew import Crew
from whimbrel.engine.messages import Start
from whimbrel.engine.rank import Orders, Outcome, Rank
from whimbrel.scheduler.router import Router


class Leader:
    """Offers what `Engine` does."""

    def __init__(
        self,
        model: str,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        meeting: Meeting | None,
        on_loss: Callable[[str], object] | None,
    ) -> None:
        """Without a `meeting`, it starts the other ranks itself."""
        self._crew = crew = Crew(meeting or Meeting.open(settings.tp), on_loss)
        self.dismiss = weakref.finalize(self, crew.dismiss)
        with ExitStack() as undo, crew.together():
            undo.callback(torch.set_num_threads, torch.get_num_threads())  # which a rank sets
            if not meeting:
                crew.spawn(Start(model, settings, logging.WARNING))
            crew.gather()
            self._rank = Rank(crew.meeting, checkpoint, settings, crew.links.append)
            self._undo = undo.pop_all()
        engine = self._rank.engine
        self.ops, self.limits, self.capacity = engine.ops, engine.limits, engine.capacity
        self._router = Router(settings.dp, self.capacity, prefix_cache=settings.prefix_cache)
        self._outcomes = [Outcome([], engine.load(), False)] * settings.dp
        self._orders = Orders()
        self._constraints: dict[int, Constraint] = {}

    @property
    def busy(self) -> bool:
        return bool(self._orders) or any(outcome.busy for outcome in self._outcomes)

    def load(self) -> SchedulerStats:
        return SchedulerStats(
            *map(sum, zip(*(astuple(each.load) for each in self._outcomes), strict=True))
        )

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        self.limits.check(request.prompt, request.params, request.source)
        if request.id in self._router:
            raise ValueError(f"request id {request.id} is in use")
        request = _in_plain_types(request)
        self._orders.adds.append((self._router.place(request), request))
        if constraint is not None:
            self._constraints[request.id] = constraint
            self._orders.masks[request.id] = constraint.allowed().tobytes()

    def cancel(self, request_id: int) -> None:
        if request_id in self._router:
            self._forget(request_id)
            self._orders.cancels.append(request_id)

    def step(self) -> list[EngineOutput]:
        """If this raises, the ranks have ended."""
        with self._crew.together():
            orders, self._orders = self._orders, Orders()
            self._outcomes = self._rank.step(orders)
        updates = [update for outcome in self._outcomes for update in outcome.updates]
        for update in updates:
            self._router.note(update)
            if update.finish_reason:
                self._forget(update.request_id)
            elif constraint := self._constraints.get(update.request_id):
                constraint.accept(update.tokens[-1])
                self._orders.masks[update.request_id] = constraint.allowed().tobytes()
        return updates

    def close(self) -> None:
        self._rank.engine.close()
        self.dismiss()
        self._undo.close()

    def _forget(self, request_id: int) -> None:
        self._router.release(request_id)
        self._constraints.pop(request_id, None)


def _in_plain_types(request: Request) -> Request:
    """Callers may use NumPy's numbers, ranges and so on. A step must not be the one to find out."""

    def plain(value: Any) -> object:
        if isinstance(value, Real):
            return int(value) if isinstance(value, Integral) else float(value)
        return dict(value) if isinstance(value, Mapping) else list(value)

    params = replace(request.params, ignore_eos=bool(request.params.ignore_eos), stop=None)
    try:
        data = msgspec.msgpack.encode(replace(request, params=params), enc_hook=plain)
        return msgspec.msgpack.decode(data, type=Request, strict=False)
    except (msgspec.MsgspecError, OverflowError, TypeError) as error:
        raise RequestError(f"the request cannot be sent to the other ranks: {error}") from error

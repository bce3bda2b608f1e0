"""Serves several models: each loads on first use, and leaves when it is idle or in the way."""

import asyncio
import contextvars
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress

from starlette.types import Receive

from whimbrel.core import host
from whimbrel.core.errors import EngineStopped, WhimbrelError, describe
from whimbrel.frontend.process_client import ProcessClient
from whimbrel.server import limits
from whimbrel.server.admission import trim_memory
from whimbrel.server.errors import ApiError
from whimbrel.server.exchange import client_gone
from whimbrel.server.metrics import LabelledMetrics, Metrics
from whimbrel.server.models import Models, Resident, ServedModel
from whimbrel.server.planning import Budget, Plan
from whimbrel.server.service import Service, Shared, open_service

logger = logging.getLogger(__name__)

_SHUTTING_DOWN = "the server is shutting down"


class Stay:
    """One time that a model is loaded, from the first request for it to its engine's end.

    Requests join it until it is told to leave, and it ends only after the last of them.
    """

    task: asyncio.Task[None]

    def __init__(self, model: ServedModel, plan: Plan, keep_alive: float) -> None:
        self.model, self.plan, self.keep_alive = model, plan, keep_alive
        self.engine = ProcessClient(plan.model, plan.settings, patience=limits.LOAD_HANG_SECONDS)
        self.service: Service | None = None  # from the end of loading to the start of unloading
        self.failure = ""  # why it has no service
        self.settled = asyncio.Event()  # it has one of those two
        self.users, self.last_used = 0, time.monotonic()
        self.holds_memory = self.is_leaving = False
        self._changed = asyncio.Event()

    @property
    def seconds_left(self) -> float:
        idle = 0 if self.users else time.monotonic() - self.last_used
        return 0 if self.is_leaving else max(self.keep_alive - idle, 0)

    @property
    def is_awaited(self) -> bool:
        return self.users > 0 and not self.settled.is_set()

    @asynccontextmanager
    async def joined(self, receive: Receive) -> AsyncIterator[Service]:
        self.users += 1
        try:
            if not self.settled.is_set():
                await self._until_settled(receive)
            if self.service is None:
                raise EngineStopped(self.failure)
            yield self.service
        finally:
            self.users, self.last_used = self.users - 1, time.monotonic()
            self._changed.set()

    async def _until_settled(self, receive: Receive) -> None:
        metrics = self.model.metrics
        if metrics.awaiting_load >= (most := limits.MAX_OPEN_ANSWERS):
            raise ApiError(429, f"{most} requests wait for this model to load: try again later")
        gone = asyncio.create_task(client_gone(receive))
        settled = asyncio.create_task(self.settled.wait())
        metrics.awaiting_load += 1
        try:
            await asyncio.wait([gone, settled], return_when=asyncio.FIRST_COMPLETED)
            if gone.done():
                raise gone.result()
        finally:
            metrics.awaiting_load -= 1
            gone.cancel()
            settled.cancel()

    def keep_for(self, seconds: float) -> None:
        self.keep_alive = seconds
        self._changed.set()

    def leave(self) -> None:
        self.is_leaving = True
        self._changed.set()

    def fail(self, reason: str) -> None:
        """Fail the requests that run or wait, and leave."""
        self.failure = self.failure or reason
        self.settled.set()
        self.leave()
        self.engine.stop(reason)

    async def until_unwanted(self) -> None:
        while self.users or self.seconds_left:
            self._changed.clear()
            with suppress(TimeoutError):
                seconds = 3600 if self.users else min(self.seconds_left, 3600)
                await asyncio.wait_for(self._changed.wait(), seconds)


class SwappingModels(Models):
    """Loads one model at a time, within `budget`. Those that need room take turns to make it."""

    def __init__(
        self, plans: Mapping[str, Plan], shared: Shared, budget: Budget, keep_alive: float
    ) -> None:
        self._plans = {
            ServedModel([name], plan.card, Metrics(name, shared.memory)): plan
            for name, plan in plans.items()
        }
        super().__init__(
            list(self._plans), shared, LabelledMetrics([each.metrics for each in self._plans])
        )
        self._budget, self._keep_alive = budget, keep_alive
        self._stays: list[Stay] = []
        self._making_room = asyncio.Lock()
        self._loading = asyncio.Lock()  # so that each engine sees what the others have taken
        self._is_stopped = False

    def find(self, name: str | None) -> ServedModel:
        for model in self.served:
            if name in model.names:
                return model
        names = ", ".join(repr(model.names[0]) for model in self.served)
        if not name:
            raise ApiError(400, f"model is required, since this server has {names}", "model")
        message = f"the model {name!r:.100} is not served here; {names} are"
        raise ApiError(404, message, "model", "model_not_found")

    @asynccontextmanager
    async def using(
        self, model: ServedModel, receive: Receive, keep_alive: float | None = None
    ) -> AsyncIterator[Service]:
        if self._is_stopped:
            raise EngineStopped(_SHUTTING_DOWN)
        stay = self._current_stay(model) or self._new_stay(model)
        if keep_alive is not None:
            stay.keep_for(keep_alive)
        async with stay.joined(receive) as service:
            yield service

    def unload(self, model: ServedModel) -> bool:
        if stay := self._current_stay(model):
            stay.keep_for(0)
        return True

    def residents(self) -> Iterator[Resident]:
        for stay in self._stays:
            if stay.service and not stay.failure:
                yield Resident(stay.model, stay.service, stay.seconds_left)

    @property
    def only(self) -> Service:
        raise ApiError(404, "this route needs a server of one model")

    @property
    def problem(self) -> str | None:
        return _SHUTTING_DOWN if self._is_stopped else None

    async def start(self, on_death: Callable[[], object]) -> None:
        """No engine's death is the server's: the next request for its model starts another."""

    def stop(self) -> None:
        self._is_stopped = True
        for stay in self._stays:
            stay.fail(_SHUTTING_DOWN)

    async def stopped(self) -> None:
        await asyncio.gather(*(stay.task for stay in self._stays))

    def _current_stay(self, model: ServedModel) -> Stay | None:
        return next((it for it in self._stays if it.model is model and not it.is_leaving), None)

    def _new_stay(self, model: ServedModel) -> Stay:
        self._stays.append(stay := Stay(model, self._plans[model], self._keep_alive))
        # In an empty context, since it outlives the id and the memory of the request that began it.
        stay.task = asyncio.create_task(self._host(stay), context=contextvars.Context())
        return stay

    async def _host(self, stay: Stay) -> None:
        name, opened = stay.model.names[0], ExitStack()
        try:
            if not self._may_pass(stay):
                await self._make_room(stay)
            if not stay.is_awaited:
                return
            stay.holds_memory = True
            async with self._loading:
                if not stay.is_awaited:
                    return
                await self._load(stay, opened)
            await stay.until_unwanted()
        except Exception as error:
            if stay.failure:  # which cut its loading short
                return
            is_expected = isinstance(error, WhimbrelError)
            stay.fail(f"{name!r} could not be loaded: {error if is_expected else describe(error)}")
            logger.error("%s", stay.failure, exc_info=not is_expected)
        finally:
            await self._unload(stay, opened)

    def _may_pass(self, stay: Stay) -> bool:
        """Whether `stay` fits now, and would be in the way of no model that waits for room."""
        staying = [it for it in self._stays if it.holds_memory and not it.is_leaving]
        waiting = [
            it for it in self._stays if it.is_awaited and not (it.holds_memory or it is stay)
        ]
        return not self._in_the_way(stay) and all(self._fit(stay, it, *staying) for it in waiting)

    async def _make_room(self, stay: Stay) -> None:
        async with self._making_room:
            while stay.is_awaited and (others := self._in_the_way(stay)):
                if not (first := others[0]).is_leaving:
                    names = first.model.names[0], stay.model.names[0]
                    logger.info("%s: must make room for %s", *names)
                first.leave()
                await asyncio.wait([first.task])

    def _in_the_way(self, stay: Stay) -> list[Stay]:
        """The stays that must end before `stay` loads: idle ones first, and least recently used."""
        others = [it for it in self._stays if it.holds_memory]
        if earlier := [it for it in others if it.model is stay.model]:
            return earlier
        others.sort(key=lambda it: (it.users > 0, not it.is_leaving, it.last_used))
        kept: list[Stay] = []
        for other in reversed(others):
            if self._fit(stay, other, *kept):
                kept.append(other)
        if surplus := [it for it in others if it not in kept]:
            return surplus
        # Other programs may have grown since the budget was set.
        coming = sum(it.plan.weights for it in (stay, *others) if not it.settled.is_set())
        return [] if self._budget.is_gpu or coming <= host.free_memory() else others

    def _fit(self, *stays: Stay) -> bool:
        return sum(it.plan.memory for it in stays) <= self._budget.size

    async def _load(self, stay: Stay, opened: ExitStack) -> None:
        model, started = stay.model, time.perf_counter()
        logger.info("%s: loading", model.names[0])
        opening = open_service(stay.engine, model.names, None, self.shared, model.metrics)
        service = await asyncio.to_thread(opened.enter_context, opening)

        def give_up(reason: str) -> None:
            logger.error("%s: %s; the next request for it starts another", model.names[0], reason)
            stay.fail(reason)

        service.engine.on_death = lambda: give_up("the engine's process has died")
        service.health.on_hang = give_up
        await service.engine.connect()
        service.health.watch()
        if not stay.failure:
            service.frontend.reset_prefix_cache(self._cache_epoch)
            model.card, stay.service = service.frontend.card, service
            stay.settled.set()
            logger.info("%s: loaded in %.2f s", model.names[0], time.perf_counter() - started)

    async def _unload(self, stay: Stay, opened: ExitStack) -> None:
        was_loaded, stay.service = stay.service is not None, None
        stay.fail("the model was unloaded")  # no request is left that this could fail
        await asyncio.to_thread(opened.close)
        self._stays.remove(stay)
        asyncio.get_running_loop().call_soon(trim_memory)  # its tokenizer is in a cycle
        if was_loaded:
            logger.info("%s: unloaded", stay.model.names[0])

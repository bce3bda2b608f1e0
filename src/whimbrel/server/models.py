"""The models that a server answers for, and how a request gets hold of one."""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client.registry import Collector
from starlette.types import Receive

from whimbrel.frontend.card import ModelCard
from whimbrel.server.metrics import Metrics
from whimbrel.server.service import Service, Shared


@dataclass(eq=False)
class ServedModel:
    """A model under its names, whether or not it is loaded. Replies carry the first."""

    names: Sequence[str]
    card: ModelCard
    metrics: Metrics


class Resident(NamedTuple):
    """A model that is loaded now."""

    model: ServedModel
    service: Service
    seconds_left: float  # until it is unloaded, if no other request comes


class Models(ABC):
    """All of a server's models. Its methods are for the event loop."""

    def __init__(self, served: Sequence[ServedModel], shared: Shared, metrics: Collector) -> None:
        self.served, self.shared, self.metrics = served, shared, metrics
        self._cache_epoch = ""  # outlasts an engine, as a cache on disk does

    @abstractmethod
    def find(self, name: str | None) -> ServedModel:
        """The model that a request names, or that has the adapter which it names."""

    def names_of(self, model: ServedModel) -> Sequence[str]:
        """All the names that lead to `model`."""
        return model.names

    @abstractmethod
    def using(
        self, model: ServedModel, receive: Receive, keep_alive: float | None = None
    ) -> AbstractAsyncContextManager[Service]:
        """Wait until `model` is loaded. It stays for the block, and `keep_alive` seconds more.

        The wait ends in an `ApiError` if `receive` tells that the client has left.
        """

    @abstractmethod
    def unload(self, model: ServedModel) -> bool:
        """Have `model` unloaded once its running requests end. False if it always stays."""

    @abstractmethod
    def residents(self) -> Iterator[Resident]: ...

    @property
    @abstractmethod
    def only(self) -> Service:
        """The model, for a route that names none. Several are an `ApiError`."""

    @property
    @abstractmethod
    def problem(self) -> str | None:
        """Why the server cannot answer."""

    @abstractmethod
    async def start(self, on_death: Callable[[], object]) -> None:
        """Begin to serve. `on_death` is called if no request can ever be answered again."""

    @abstractmethod
    def stop(self) -> None:
        """Fail every open request and every later one, and tell the engines to end."""

    async def stopped(self) -> None:  # noqa: B027 (optional)
        """Wait for the engines that were started on the event loop."""

    def reset_prefix_cache(self) -> None:
        self._cache_epoch = secrets.token_hex(8)
        for resident in self.residents():
            resident.service.frontend.reset_prefix_cache(self._cache_epoch)

    @property
    def open_requests(self) -> int:
        return sum(each.service.engine.open_requests for each in self.residents())


class OneModel(Models):
    """A model that was loaded before the server started, and stays."""

    def __init__(self, service: Service) -> None:
        model = ServedModel(service.names, service.frontend.card, service.metrics)
        super().__init__([model], service.shared, service.metrics)
        self._service = service

    def find(self, name: str | None) -> ServedModel:
        self._service.find_adapter(name)
        return self.served[0]

    def names_of(self, model: ServedModel) -> Sequence[str]:
        return [*model.names, *self._service.frontend.adapters.named]

    def using(
        self, model: ServedModel, receive: Receive, keep_alive: float | None = None
    ) -> AbstractAsyncContextManager[Service]:
        return nullcontext(self._service)

    def unload(self, model: ServedModel) -> bool:
        return False

    def residents(self) -> Iterator[Resident]:
        yield Resident(self.served[0], self._service, math.inf)

    @property
    def only(self) -> Service:
        return self._service

    @property
    def problem(self) -> str | None:
        return self._service.health.problem

    async def start(self, on_death: Callable[[], object]) -> None:
        self._service.engine.on_death = on_death
        await self._service.engine.connect()
        self._service.health.watch()

    def stop(self) -> None:
        self._service.engine.stop()

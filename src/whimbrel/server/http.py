"""Runs the application until a signal, or the engine's death, ends it."""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable

import uvicorn
import uvloop
from starlette.types import ASGIApp

from whimbrel.core.errors import EngineStopped
from whimbrel.frontend.process_client import ProcessClient

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 3  # for open requests to finish, and for /health to tell of a dead engine


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, engine: ProcessClient, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=4096,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that we never close first
            timeout_graceful_shutdown=_GRACE_SECONDS + 1,
        )
        super().__init__(config)
        self._engine, self._on_ready = engine, on_ready
        self.engine_died = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.on_death = self._on_engine_death
        await self._engine.connect()
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._engine.stop)
        await super().shutdown(sockets)
        self._engine.stop()

    def _on_engine_death(self) -> None:
        logger.error("the engine's process has died; the server ends in %d s", _GRACE_SECONDS)
        self.engine_died = True
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, setattr, self, "should_exit", True)


def serve(
    app: ASGIApp, engine: ProcessClient, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    server = _Server(app, engine, on_ready)
    gc.freeze()  # what was imported is here to stay, and walking it would pause every stream
    uvloop.run(server.serve([listener]))
    if server.engine_died:
        raise EngineStopped("the engine's process has died")

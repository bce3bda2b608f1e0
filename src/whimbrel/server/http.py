"""Runs the application until a signal, or the engine's death, ends it."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable
from functools import partial
from ssl import SSLContext
from types import FrameType
from typing import Any, cast

import uvicorn
import uvloop
from starlette.types import ASGIApp

from whimbrel.core.errors import EngineStopped
from whimbrel.core.heap import limit_kept_memory
from whimbrel.server.admission import return_freed_memory, trim_memory
from whimbrel.server.connection import Connection, ConnectionLimit
from whimbrel.server.models import Models

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 3  # for open requests after Ctrl-C, and for /health to tell of a dead engine
_BURST_CONNECTIONS = 1024  # each takes about 20 KiB
# A full collection walks some 140 objects of each open request, while every stream waits. At
# Python's own pace, a burst of connections would start six of them, nearly back to back.
_COLLECTIONS_BETWEEN_FULL = 200


class Server(uvicorn.Server):
    """Serves `app` over HTTP or HTTPS, and drains its open requests before it exits."""

    def __init__(
        self,
        app: ASGIApp,
        models: Models,
        *,
        tls: SSLContext | None,
        drain_seconds: int,
        on_ready: Callable[[], None],
    ) -> None:
        config = uvicorn.Config(
            app,
            http=cast(Any, partial(Connection, ConnectionLimit())),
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
        config.load()
        config.ssl = tls
        super().__init__(config)
        self._models, self._drain_seconds, self._on_ready = models, drain_seconds, on_ready
        self._engine_died = False
        self._peak_connections = 0

    def serve_forever(self, listener: socket.socket) -> None:
        gc.freeze()  # what was imported is here to stay, and walking it would pause every stream
        gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_BETWEEN_FULL)
        limit_kept_memory()
        uvloop.run(self.serve([listener]))
        if self._engine_died:
            raise EngineStopped("the engine's process has died")

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._models.start(self._on_engine_death)
        return_freed_memory(self._models.shared.memory)
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        """Give memory back whenever a burst of connections has passed."""
        count = len(self.server_state.connections)
        self._peak_connections = max(self._peak_connections, count)
        if self._peak_connections > max(_BURST_CONNECTIONS, 8 * count):
            self._peak_connections = 0
            asyncio.get_running_loop().call_later(1, trim_memory)  # once their tasks have ended
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        seconds = self._drain_seconds
        if sig != signal.SIGTERM:
            seconds = min(seconds, _GRACE_SECONDS)
        self.config.timeout_graceful_shutdown = seconds + 1  # for clients that have stopped reading
        asyncio.get_running_loop().call_soon_threadsafe(self._stop_engine_after, seconds)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        self._models.stop()
        await self._models.stopped()

    def _stop_engine_after(self, seconds: int) -> None:
        if count := self._models.open_requests:
            logger.info("draining: %d open answers have %d s to finish", count, seconds)
        asyncio.get_running_loop().call_later(seconds, self._models.stop)

    def _on_engine_death(self) -> None:
        logger.error("the engine's process has died; the server ends in %d s", _GRACE_SECONDS)
        self._engine_died = True
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, setattr, self, "should_exit", True)

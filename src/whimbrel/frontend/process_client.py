"""Runs the engine loop in a process of its own, for the server."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import EngineStopped
from whimbrel.core.logs import LogSettings
from whimbrel.core.settings import SAVE_SECONDS, EngineSettings
from whimbrel.executor.messages import (
    Add,
    Cancel,
    EndTokens,
    Event,
    MakeChange,
    Progress,
    ShareAdapter,
    Start,
    StartFailed,
    Unpacker,
    pack,
)
from whimbrel.frontend.client import EngineClient
from whimbrel.frontend.processor import InputProcessor

_EXIT_SECONDS = 2  # for the engine to tell other ranks that it ends on purpose


class ProcessClient(EngineClient, asyncio.Protocol):
    """Talks to the engine's process over a socket, from the event loop that called `connect`.

    Loading fails if the process does nothing for `patience` seconds.
    """

    def __init__(self, model: str, settings: EngineSettings, patience: float | None = None) -> None:
        super().__init__(model, settings)
        self._patience = patience
        self.on_death: Callable[[], object] = lambda: None
        self._unpacker = Unpacker(Event)
        self.bytes_received = 0
        self._is_launched = False

    def launch(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "whimbrel.executor.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the server, which ends the engine in turn
            )
        self._socket.sendall(pack(Start(self.model, self.settings, LogSettings.current())))
        self._is_launched = True

    def start(self, checkpoint: Checkpoint, processor: InputProcessor) -> None:
        self.check()  # a `stop` before the launch had no process to tell
        with suppress(ConnectionError):  # if it has failed already, its reason is still to be read
            self._socket.sendall(pack(EndTokens(processor.end_tokens)))
        while data := self._read_while_loading():
            for event in self._unpacker.feed(data):
                if isinstance(event, StartFailed):
                    raise EngineStopped(event.reason)
                if not isinstance(event, Progress):
                    self._receive(event)
                    checkpoint.check_unchanged()  # or the two processes could have different models
                    return
        raise EngineStopped(f"the engine ended while loading, with status {self._process.wait()}")

    def _read_while_loading(self) -> bytes:
        self._socket.settimeout(self._patience)
        try:
            return self._socket.recv(2**16)
        except ConnectionError:
            return b""
        except TimeoutError:
            raise EngineStopped(f"the engine made no progress for {self._patience} s") from None

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)

    def stop(self, reason: str = "the server is shutting down") -> None:
        """Fail every open job, and have the process end, once it has saved to any `cache_dir`."""
        super().stop(reason)
        if self._is_launched:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.stop()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS + (SAVE_SECONDS if self.settings.cache_dir else 0))
        self._process.kill()
        self._process.wait()
        self._socket.close()

    def data_received(self, data: bytes) -> None:
        self.bytes_received += len(data)
        for event in self._unpacker.feed(data):
            self._receive(event)

    def connection_lost(self, _: Any) -> None:
        if not self.stopped:
            self.stop("the engine's process has died")
            self.on_death()

    def _send(self, command: Add | Cancel | ShareAdapter | MakeChange) -> None:
        self._transport.write(pack(command))

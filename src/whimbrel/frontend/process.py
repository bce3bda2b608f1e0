"""Starts the engine in its own process, and talks to it from an event loop."""

import asyncio
import logging
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from whimbrel.core.errors import GenerationError, RequestError, WhimbrelError
from whimbrel.core.grammar import Grammar
from whimbrel.core.settings import EngineSettings
from whimbrel.executor.messages import (
    Add,
    Cancel,
    Compiled,
    EndTokens,
    Event,
    Failed,
    Ready,
    Report,
    Start,
    Unpacker,
    pack,
)
from whimbrel.frontend.request_state import RequestState

_EXIT_SECONDS = 2  # for the engine to tell other ranks that it ends on purpose


class EngineStopped(WhimbrelError):
    """The engine's process has ended, or is about to."""


class Job:
    """Answers that are added, waited for and cancelled together.

    Updates go straight into the answers, with no queue between. A reader that falls behind finds
    more text when it next looks, and holds nobody up.
    """

    def __init__(
        self, answers: Sequence[RequestState], grammar: Grammar | None, *, eager: bool
    ) -> None:
        self.answers, self.grammar = answers, grammar
        self.eager = eager  # whether every token is a change, or only the end of an answer
        self.accepted = grammar is None
        self.error: Exception | None = None
        self.changed = asyncio.Event()

    async def wait(self) -> None:
        """Until something has changed since the last call."""
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error

    async def finish(self) -> None:
        while not all(answer.finish_reason for answer in self.answers):
            await self.wait()


class EngineProcess(asyncio.Protocol):
    """Make it, `wait_until_ready`, then `connect` from the loop that will use it."""

    def __init__(self, model: str, settings: EngineSettings) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "whimbrel.executor.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the server, which ends the engine in turn
            )
        level = logging.getLogger("whimbrel").getEffectiveLevel()
        self._socket.sendall(pack(Start(model, settings, level)))
        self._unpacker = Unpacker(Event)
        self._open: dict[int, tuple[RequestState, Job]] = {}
        self.stopped: EngineStopped | None = None
        self.generated_tokens = 0
        self.on_death: Callable[[], object] = lambda: None

    @property
    def open_answers(self) -> int:
        return len(self._open)

    def wait_until_ready(self, end_tokens: list[int]) -> None:
        with suppress(ConnectionError):  # if it has failed already, its reason is still to be read
            self._socket.sendall(pack(EndTokens(end_tokens)))
        with suppress(ConnectionError):
            while data := self._socket.recv(2**16):
                match self._unpacker.feed(data):
                    case [Ready(limits, capacity, load)]:
                        self.limits, self.capacity, self.load = limits, capacity, load
                        return
                    case [Failed(_, reason), *_]:
                        raise EngineStopped(reason)
        raise EngineStopped(f"the engine ended while loading, with status {self._process.wait()}")

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)

    def add(self, job: Job) -> None:
        if self.stopped:
            raise EngineStopped(*self.stopped.args)
        self._transport.write(pack(Add([answer.request for answer in job.answers], job.grammar)))
        self._open |= {answer.request.id: (answer, job) for answer in job.answers}

    def cancel(self, job: Job, error: Exception | None = None) -> None:
        """Drop what is left of `job`. Whoever waits for it gets `error`."""
        ids = [answer.request.id for answer in job.answers]
        self._cancel([id for id in ids if self._open.pop(id, None)])
        if error and not job.error:
            job.error = error
            job.changed.set()

    def stop(self, reason: str = "the server is shutting down") -> None:
        """Fail every open job and end the process, which holds nothing worth saving."""
        self.stopped = self.stopped or EngineStopped(reason)
        for job in {job for _, job in self._open.values()}:
            self.cancel(job, EngineStopped(reason))
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.stop()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._socket.close()

    def data_received(self, data: bytes) -> None:
        for event in self._unpacker.feed(data):
            match event:
                case Report():
                    self._deliver(event)
                case Compiled(request_id) if request_id in self._open:
                    _, job = self._open[request_id]
                    job.accepted = True
                    job.changed.set()
                case Failed(int(request_id), reason, field) if request_id in self._open:
                    self.cancel(self._open[request_id][1], RequestError(reason, field))

    def connection_lost(self, _: Any) -> None:
        if not self.stopped:
            self.stop("the engine's process has died")
            self.on_death()

    def _deliver(self, report: Report) -> None:
        self.load = report.load
        stopped_by_text = []
        for update in report.updates:
            if (entry := self._open.get(update.request_id)) is None:
                continue  # cancelled while this was on its way
            answer, job = entry
            self.generated_tokens += len(update.tokens)
            if update.error:
                self.cancel(job, GenerationError(update.error))
            elif answer.feed(update):
                del self._open[update.request_id]
                if not update.finish_reason:
                    stopped_by_text.append(update.request_id)
                job.changed.set()
            elif job.eager:
                job.changed.set()
        self._cancel(stopped_by_text)

    def _cancel(self, request_ids: list[int]) -> None:
        if request_ids and not self.stopped:
            self._transport.write(pack(Cancel(request_ids)))

"""Runs each grammar in a process beside the engine loop, so that no other request waits for it."""

import os
import selectors
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from time import perf_counter
from typing import NamedTuple

import numpy as np

from whimbrel.core.errors import GenerationError, RequestError
from whimbrel.core.grammar import Grammar
from whimbrel.core.request import Request
from whimbrel.engine.constraints import MaskLate
from whimbrel.executor.grammar_protocol import (
    FIRST,
    OVER_BUDGET,
    SERIAL_BYTES,
    Advance,
    Compile,
    Mask,
    Refused,
    Release,
    Vocabulary,
)
from whimbrel.executor.messages import Unpacker, pack
from whimbrel.ops.tensor import Array

_SPARE_PROCESSES = 8  # beyond one for each running request, to compile for the next ones
_DRAFT_SECONDS = 0.002  # the wait for a mask between two draft tokens


class _Link:
    """One grammar's requests, and the socket to its process. It never blocks."""

    socket: socket.socket  # once the process has started

    def __init__(self, serial: int, grammar: Grammar, requests: list[Request]) -> None:
        self.serial, self.field = serial.to_bytes(SERIAL_BYTES), grammar.field
        self.requests = {request.id: request for request in requests}
        self.unsent, self.unpacker = bytearray(pack(Compile(grammar))), Unpacker(Mask | Refused)


class RemoteGrammar:
    """The constraint of one request, whose masks come from its grammar's process."""

    def __init__(self, pool: "GrammarPool", request_id: int, mask: bytes) -> None:
        self._pool, self._id, self.mask = pool, request_id, mask

    def allowed(self) -> Array:
        if self._id in self._pool.late:
            self._pool.receive(_DRAFT_SECONDS, {self._id})
            if self._id in self._pool.late:
                raise MaskLate
        return np.frombuffer(self.mask, np.int32)

    def accept(self, token: int) -> None:
        self._pool.advance(self._id, token)


class Compiled(NamedTuple):
    requests: list[tuple[Request, RemoteGrammar]]


class Failed(NamedTuple):
    request_ids: list[int]
    error: Exception


class GrammarPool:
    """The engine loop's side of `grammar_worker`, which the first grammar starts if need be.

    All of it runs on the loop's thread. `receive` appends what has happened to `events`.
    """

    def __init__(self, vocabulary: Callable[[], Vocabulary], max_num_seqs: int) -> None:
        self.events: deque[Compiled | Failed] = deque()
        self.late: set[int] = set()  # the requests whose next mask has not come
        self.links: dict[int, _Link] = {}  # by request id
        self._vocabulary, self._most = vocabulary, max_num_seqs + _SPARE_PROCESSES
        self._constraints: dict[int, RemoteGrammar] = {}
        self._queued: dict[_Link, None] = {}  # in order
        self._started: set[_Link] = set()
        self._writing: set[_Link] = set()
        self._selector, self._serials = selectors.DefaultSelector(), count()
        self._supervisor: _Supervisor | None = None

    def start(self) -> None:
        """Have the vocabulary indexed, unless that has begun."""
        if not self._supervisor:
            self._supervisor = _Supervisor(pack(self._vocabulary()))
            self._selector.register(self._supervisor.socket, selectors.EVENT_READ)

    def submit(self, grammar: Grammar, requests: list[Request]) -> None:
        link = _Link(next(self._serials), grammar, requests)
        if self._supervisor and self._supervisor.has_ended and not self.links:
            self._drop_supervisor()
        self.start()
        self._queued[link] = None
        self.links |= dict.fromkeys(link.requests, link)

    def advance(self, request_id: int, token: int) -> None:
        self.late.add(request_id)
        self._send(self.links[request_id], Advance(request_id, token))

    def release(self, request_id: int) -> None:
        """Forget a request, if it has a grammar. The process ends with its last one."""
        if (link := self.links.pop(request_id, None)) is None:
            return
        del link.requests[request_id]
        self.late.discard(request_id)
        self._constraints.pop(request_id, None)
        if not link.requests:
            self._end(link)
        elif link in self._started:
            self._send(link, Release(request_id))

    def receive(self, seconds: float, awaited: set[int] | None = None) -> None:
        """Take in what has come. Wait up to `seconds` for the `awaited` masks, or for anything."""
        deadline = perf_counter() + seconds
        self._start_queued()
        for link in list(self._writing):
            self._flush(link)
        while True:
            is_done = awaited is not None and self.late.isdisjoint(awaited)
            for key, _ in self._selector.select(0 if is_done else deadline - perf_counter()):
                if key.data is None:
                    self._read_supervisor()
                elif key.data in self._started:
                    self._read(key.data)
            if not awaited or self.late.isdisjoint(awaited) or perf_counter() > deadline:
                return

    def close(self) -> None:
        for link in list(self._started):
            self._end(link)
        if self._supervisor:
            self._supervisor.close()
        self._selector.close()

    def _start_queued(self) -> None:
        supervisor = self._supervisor
        while supervisor and supervisor.is_ready and self._queued:
            if len(self._started) >= self._most:
                return
            link = next(iter(self._queued))
            try:
                link.socket = supervisor.start_child(link.serial)
            except OSError as error:
                self._fail(link, GenerationError(f"no process for a grammar: {error.strerror}"))
                continue
            del self._queued[link]
            self._selector.register(link.socket, selectors.EVENT_READ, link)
            self._started.add(link)
            self._writing.add(link)

    def _send(self, link: _Link, message: Advance | Release) -> None:
        if link in self._started:  # or it has failed, and the loop is about to hear of that
            link.unsent += pack(message)
            self._writing.add(link)

    def _flush(self, link: _Link) -> None:
        with suppress(BlockingIOError, ConnectionError):  # `_read` finds a process that has ended
            del link.unsent[: link.socket.send(link.unsent)]
        if not link.unsent:
            self._writing.remove(link)

    def _read(self, link: _Link) -> None:
        try:
            data = link.socket.recv(2**18)
        except ConnectionError:
            data = b""
        if not data:
            message = f"{link.field} cannot be enforced: {OVER_BUDGET}"
            self._fail(link, RequestError(message, link.field))
        for reply in link.unpacker.feed(data):
            if isinstance(reply, Refused):
                reason, field = reply.reason, reply.field
                self._fail(link, RequestError(reason, field) if field else GenerationError(reason))
            elif reply.request_id == FIRST:
                new = {id: RemoteGrammar(self, id, reply.allowed) for id in link.requests}
                self._constraints |= new
                self.events.append(Compiled([(link.requests[id], new[id]) for id in new]))
            elif constraint := self._constraints.get(reply.request_id):
                constraint.mask = reply.allowed
                self.late.discard(reply.request_id)

    def _read_supervisor(self) -> None:
        """It says when it is ready. If it has ended, the next grammar starts another."""
        assert self._supervisor
        if not self._supervisor.read_ready():
            self._drop_supervisor()

    def _drop_supervisor(self) -> None:
        assert self._supervisor
        for link in [*self._queued, *self._started]:
            self._fail(link, GenerationError("the process that runs grammars has ended"))
        self._selector.unregister(self._supervisor.socket)
        self._supervisor.close()
        self._supervisor = None

    def _fail(self, link: _Link, error: Exception) -> None:
        self._end(link)
        self.events.append(Failed(list(link.requests), error))

    def _end(self, link: _Link) -> None:
        self._queued.pop(link, None)
        if link in self._started:
            assert self._supervisor
            self._started.remove(link)
            self._writing.discard(link)
            self._selector.unregister(link.socket)
            link.socket.close()
            self._supervisor.end_child(link.serial)


class _Supervisor:
    """The process that forks one for each grammar."""

    def __init__(self, vocabulary: bytes) -> None:
        self.is_ready = False
        self.socket, theirs = socket.socketpair()
        # One thread, since it forks; and this program's modules, wherever they were found.
        settings = {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with theirs:
            program = "whimbrel.executor.grammar_worker", str(theirs.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", *program],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is not for it
                env=os.environ | settings,
            )
        self._writer = threading.Thread(
            target=self._process.communicate, args=[vocabulary], daemon=True
        )
        self._writer.start()

    @property
    def has_ended(self) -> bool:
        return not self._writer.is_alive()  # which goes on to wait for the process

    def read_ready(self) -> bool:
        """Read its one message. False means that it has ended."""
        self.is_ready = False
        with suppress(ConnectionError):
            self.is_ready = bool(self.socket.recv(1))
        return self.is_ready

    def start_child(self, serial: bytes) -> "socket.socket":
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.socket, [serial], [theirs.fileno()])
        ours.setblocking(False)
        return ours

    def end_child(self, serial: bytes) -> None:
        with suppress(ConnectionError):
            self.socket.sendall(serial)

    def close(self) -> None:
        if not self.is_ready:  # so it has no children to end
            self._process.kill()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # a forked copy would keep it open
        self.socket.close()
        self._writer.join()

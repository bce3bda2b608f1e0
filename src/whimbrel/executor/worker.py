"""The engine's own process. Its one argument is the descriptor of a socket to the server."""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import RankLost, RequestError, WhimbrelError
from whimbrel.core.request import EngineOutput
from whimbrel.engine.engine import Engine
from whimbrel.engine.grammars import GrammarCompiler, GrammarConstraint
from whimbrel.executor.messages import (
    Add,
    Cancel,
    Command,
    Compiled,
    EndTokens,
    Failed,
    Message,
    Ready,
    Report,
    Start,
    Unpacker,
    pack,
)
from whimbrel.executor.starting import start_engine

logger = logging.getLogger("whimbrel.engine")

_STACK_BYTES = 2**28  # the compiler recurses through a grammar; untouched stack costs nothing

Compiling = Future[list[GrammarConstraint]]

_exit_hooks: list[Callable[[], object]] = []  # to be called before a wanted exit


class Worker:
    def __init__(self, start: Start, server: socket.socket, inbox: SimpleQueue[Any]) -> None:
        self._server, self._inbox, self._is_ready = server, inbox, False
        checkpoint = open_checkpoint(start.model, start.settings.load_format)
        self._engine = engine = start_engine(
            start.model, checkpoint, start.settings, self._on_rank_lost
        )
        if not isinstance(engine, Engine):
            _exit_hooks.append(engine.shutdown)
        # Now, since this holds the GIL and would freeze running streams later.
        ends: EndTokens = inbox.get()
        started = time.perf_counter()
        self._compiler = GrammarCompiler(checkpoint, engine.limits.vocab_size, ends.tokens)
        logger.info("grammars: vocabulary indexed in %.2f s", time.perf_counter() - started)
        self._pool = ThreadPoolExecutor(2, "grammar")
        self._compiling: dict[int, Compiling] = {}
        self._constraints: dict[int, GrammarConstraint] = {}

    def run(self) -> None:
        engine, inbox = self._engine, self._inbox
        reported = engine.load()
        self._send(Ready(engine.limits, engine.capacity, reported))
        self._is_ready = True
        while True:
            if not engine.busy:
                self._handle(inbox.get())
            while not inbox.empty():
                self._handle(inbox.get())
            updates = engine.step() if engine.busy else []
            if self._constraints:
                self._check_constraints(updates)
            if (load := engine.load()) != reported or updates:
                self._send(Report(updates, load))
                reported = load

    def _handle(self, command: Command | tuple[Add, Compiling]) -> None:
        match command:
            case Add(requests, None):
                for request in requests:
                    self._engine.add(request)
            case Add(requests, grammar) if grammar:
                future = self._pool.submit(self._compiler.compile, grammar, len(requests))
                self._compiling |= {request.id: future for request in requests}
                future.add_done_callback(partial(self._post, command))
            case Cancel(request_ids):
                for request_id in request_ids:
                    self._engine.cancel(request_id)
                    self._constraints.pop(request_id, None)
                    if unwanted := self._compiling.pop(request_id, None):
                        unwanted.cancel()
            case (Add() as add, future):
                self._add_compiled(add, future)

    def _post(self, add: Add, future: Compiling) -> None:
        self._inbox.put((add, future))

    def _add_compiled(self, add: Add, future: Compiling) -> None:
        # Choices that have not started are only ever cancelled together.
        if None in [self._compiling.pop(request.id, None) for request in add.requests]:
            return
        first = add.requests[0].id
        if error := future.exception():
            self._send(Failed(first, str(error), getattr(error, "field", None)))
            return
        self._send(Compiled(first))
        for request, constraint in zip(add.requests, future.result(), strict=True):
            self._constraints[request.id] = constraint
            self._engine.add(request, constraint)

    def _check_constraints(self, updates: list[EngineOutput]) -> None:
        for update in updates:
            if update.finish_reason and (ended := self._constraints.pop(update.request_id, None)):
                try:
                    ended.check()
                except RequestError as error:
                    self._send(Failed(update.request_id, str(error), error.field))

    def _on_rank_lost(self, reason: str) -> None:
        """Another rank is gone, and the main thread may be idle or stuck."""
        if self._is_ready:
            logger.error("%s", reason)
        else:
            self._send(Failed(None, reason))
        os._exit(1)

    def _send(self, message: Message) -> None:
        self._server.sendall(pack(message))


def _listen(server: socket.socket, inbox: SimpleQueue[Any]) -> None:
    """The socket closes however the server ends, so the engine cannot outlive it."""
    unpacker = Unpacker(Command)
    try:
        while data := server.recv(2**16):
            for command in unpacker.feed(data):
                inbox.put(command)
    except ConnectionError:
        pass
    except Exception:
        logger.exception("the engine could not read a command")
    for exit_hook in _exit_hooks:
        exit_hook()
    os._exit(0)


def main() -> None:
    server = socket.socket(fileno=int(sys.argv[1]))
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_listen, args=(server, inbox), daemon=True).start()
    start: Start = inbox.get()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("whimbrel").setLevel(start.log_level)
    worker = None
    try:
        worker = Worker(start, server, inbox)
        worker.run()
    except WhimbrelError as error:
        if isinstance(error, RankLost):
            time.sleep(1)  # `_on_rank_lost` is about to report it
        if worker:
            logger.error("%s", error)
        else:
            server.sendall(pack(Failed(None, str(error))))
    except ConnectionError:
        pass
    except BaseException:
        logger.exception("the engine failed")
    os._exit(1)  # without waiting for a grammar that is still compiling


if __name__ == "__main__":
    main()

"""The engine's own process. Its one argument is the descriptor of a socket to the server."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from whimbrel.checkpoint import Source, open_checkpoint
from whimbrel.core.errors import RankLost, WhimbrelError
from whimbrel.core.heap import trim_heap
from whimbrel.core.progress import on_progress
from whimbrel.core.settings import SAVE_SECONDS
from whimbrel.engine.engine import Engine
from whimbrel.executor.grammar_protocol import Vocabulary
from whimbrel.executor.loop import EngineLoop
from whimbrel.executor.messages import (
    Command,
    EndTokens,
    Message,
    Progress,
    Ready,
    Report,
    Start,
    StartFailed,
    Unpacker,
    pack,
)
from whimbrel.executor.starting import start_engine

if TYPE_CHECKING:
    from whimbrel.executor.prefill_server import PrefillServer

logger = logging.getLogger("whimbrel.engine")

_BURST_REQUESTS = 256  # that wait at once
_WORK_SECONDS = 0.01  # of CPU time, which count as progress in loading


class Worker:
    """Loads an engine, and runs its loop on the commands that arrive over `server`."""

    def __init__(self, server: socket.socket) -> None:
        self._server, self._is_ready = server, False
        self._had_burst = self._saves = False
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._exit_hook: Callable[[], object] = lambda: None  # called before a wanted exit
        self._prefills: PrefillServer | None = None

    def run(self) -> None:
        """Load and serve. This returns only after a failure, which it has reported."""
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._start(self._inbox.get()).run()
            self._exit()
        except WhimbrelError as error:
            if isinstance(error, RankLost):
                time.sleep(1)  # `_on_rank_lost` is about to report it
            self._report(str(error))
        except BaseException:
            logger.exception("the engine failed")

    def _start(self, start: Start) -> EngineLoop:
        start.logs.apply()
        if start.settings.role == "prefill":
            from whimbrel.executor.prefill_server import PrefillServer

            self._prefills = PrefillServer(start.settings, self._inbox)
        source = Source.of(start.settings)
        with self._reporting_work():
            checkpoint = open_checkpoint(start.model, start.settings.load_format, source=source)
            engine = start_engine(start.model, checkpoint, start.settings, self._on_rank_lost)
            engine.warm_up()
        if not isinstance(engine, Engine):
            self._exit_hook = engine.shutdown
        ends: EndTokens = self._inbox.get()
        # Now, since the files may change, and reading them later would hold up running streams.
        vocabulary = Vocabulary(checkpoint.tokenizer_json(), engine.limits.vocab_size, ends.tokens)
        self._saves = start.settings.cache_dir is not None
        if self._prefills:
            assert isinstance(engine, Engine) and engine.transfers
            self._prefills.start(engine.transfers)
        self._send(Ready(engine.limits, engine.capacity, engine.load()))
        on_progress(lambda: self._send(Progress()))
        self._is_ready = True
        loop = EngineLoop(engine, lambda: vocabulary, self._inbox, self._emit)
        if vocabulary.description:
            loop.grammars.start()  # so that the first grammar does not wait for it
        return loop

    @contextmanager
    def _reporting_work(self) -> Iterator[None]:
        """Send `Progress` whenever the process has computed, to tell a slow load from a hang."""
        ended = threading.Event()

        def report() -> None:
            last = 0.0
            while not ended.wait(1):
                if (used := time.process_time() - time.thread_time()) > last + _WORK_SECONDS:
                    last = used
                    self._send(Progress())

        (reporter := threading.Thread(target=report, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            reporter.join()

    def _listen(self) -> None:
        """Queue commands until the socket closes, which it does however the server ends."""
        unpacker = Unpacker(Command)
        try:
            while data := self._server.recv(2**16):
                for command in unpacker.feed(data):
                    self._inbox.put(command)
        except ConnectionError:
            pass
        except Exception:
            logger.exception("the engine could not read a command")
            os._exit(1)
        if self._saves:  # the loop saves and exits, unless it is stuck
            self._inbox.put(None)
            time.sleep(SAVE_SECONDS)
        self._exit()

    def _exit(self) -> None:
        self._exit_hook()
        os._exit(0)

    def _on_rank_lost(self, reason: str) -> None:
        """Exit from the heartbeat's thread, since the main one may be idle or stuck."""
        self._report(reason)
        os._exit(1)

    def _report(self, reason: str) -> None:
        if self._is_ready:
            logger.error("%s", reason)
        else:
            self._send(StartFailed(reason))

    def _emit(self, event: Message) -> None:
        """Send the loop's event, and give memory back if it shows that a long queue has emptied."""
        self._send(event)
        if isinstance(event, Report):
            self._had_burst |= event.stats.waiting > _BURST_REQUESTS
            if self._had_burst and not event.stats.waiting:
                self._had_burst = False
                trim_heap()

    def _send(self, message: Message) -> None:
        if self._prefills:
            self._prefills.note(message)
        with suppress(ConnectionError):  # `_listen` notices too, and ends the process
            self._server.sendall(pack(message))


if __name__ == "__main__":
    # systemd signals every process of a service, and the server needs this one while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # other ranks inherit it
    Worker(socket.socket(fileno=int(sys.argv[1]))).run()
    os._exit(1)  # without the exit hooks, which could wait for a lost device

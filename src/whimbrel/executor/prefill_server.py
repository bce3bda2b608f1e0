"""The transfer port of `--role prefill`: computes prompts for decode servers, and sends pages.

No page is held for a decode server, so none can leak. One that is evicted too soon is a miss.
"""

import itertools
import logging
import socket
import socketserver
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from whimbrel.core.cache import Key
from whimbrel.core.errors import SettingsError, describe
from whimbrel.core.progress import note_progress
from whimbrel.core.request import EngineOutput, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.transfers import Transfers
from whimbrel.executor.messages import Add, Cancel, Message, Report
from whimbrel.tiers import wire
from whimbrel.tiers.record import write_record

logger = logging.getLogger("whimbrel.engine")

T = TypeVar("T")

_MOST_CONNECTIONS = 512
_HANG_SECONDS = 60  # without a sign of life from the engine, or with a peer that takes no page


class PrefillServer(socketserver.ThreadingTCPServer):
    """Has a thread for each connection, which reaches the engine only through the loop's inbox."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MOST_CONNECTIONS

    def __init__(self, settings: EngineSettings, inbox: SimpleQueue[Any]) -> None:
        """Read the key and bind the port, so that a mistake does not wait for a load."""
        self._tls = wire.Tls(str(settings.transfer_key), is_server=True)
        self._inbox, self._heard = inbox, monotonic()
        self._ids = itertools.count(-1, -1)  # those of the HTTP server's requests count upward
        self._prefills: dict[int, Future[EngineOutput]] = {}
        self._room = threading.Semaphore(_MOST_CONNECTIONS)
        host, port = settings.transfer_endpoint
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), socketserver.BaseRequestHandler)
        except OSError as error:
            address = settings.transfer_address
            raise SettingsError(f"cannot listen on {address}: {error.strerror}") from error

    def server_activate(self) -> None:
        """Leave listening to `start`, so that peers do not wait for a model that still loads."""

    def start(self, transfers: Transfers) -> None:
        self._transfers = transfers
        super().server_activate()
        threading.Thread(target=self.serve_forever, name="whimbrel-transfer", daemon=True).start()
        logger.info("transfer port: %d", self.socket.getsockname()[1])

    def note(self, event: Message) -> None:
        """Take in what the engine reports. Any event shows that it lives."""
        self._heard = monotonic()
        for output in event.outputs if isinstance(event, Report) else ():
            if output.finish_reason and (prefill := self._prefills.pop(output.request_id, None)):
                prefill.set_result(output)

    def service_actions(self) -> None:
        """Have an idle engine give signs of life, as `/health` cannot tell when it has work."""
        if self._inbox.empty():
            self._inbox.put(note_progress)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with (
                suppress(OSError),  # the peer has no key or has left, and is the one to say so
                self._tls.wrap(request) as connection,
                connection.makefile("rwb") as stream,
            ):
                connection.settimeout(_HANG_SECONDS)
                wire.send(stream, wire.Hello(self._transfers.identity))
                match question := wire.receive(stream, wire.Prefill | wire.Pull):
                    case wire.Prefill():
                        wire.send(stream, self._prefill(question, stream))
                    case wire.Pull(keys):
                        self._send_pages(keys, stream)
        except Exception as error:
            logger.warning("a transfer failed: %s", describe(error))
        finally:
            self._room.release()

    def _prefill(self, asked: wire.Prefill, stream: BufferedIOBase) -> wire.Message:
        id, params = next(self._ids), SamplingParams(max_tokens=1, priority=asked.priority)
        request = Request(
            id, asked.prompt, params, asked.cache_salt, media=asked.media, borders=asked.borders
        )
        ended = self._prefills[id] = Future[EngineOutput]()
        self._inbox.put(Add([request], None))
        try:
            output = self._await(ended, stream)
        finally:
            if self._prefills.pop(id, None):
                self._inbox.put(Cancel([id]))
        if output.error:
            return wire.Refused(output.error)
        return wire.Prefilled(self._transfers.cached(asked.keys), output.cached_tokens)

    def _send_pages(self, keys: list[Key], stream: BufferedIOBase) -> None:
        while keys:
            if not (pages := self._between_steps(partial(self._transfers.export, keys), stream)):
                wire.send(stream, wire.Refused("its cache evicted pages before they were read"))
                return
            wire.send(stream, wire.Pages(len(pages)))
            for name, page in pages:
                write_record(stream, name, page())
            stream.flush()
            keys = keys[len(pages) :]

    def _between_steps(self, work: Callable[[], T], stream: BufferedIOBase) -> T:
        result = Future[T]()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        self._inbox.put(run)
        return self._await(result, stream)

    def _await(self, future: Future[T], stream: BufferedIOBase) -> T:
        """Wait, and tell the peer so. That raises if the peer has left."""
        since = monotonic()
        while not wait([future], wire.BEAT_SECONDS).done:
            if monotonic() > max(since, self._heard) + _HANG_SECONDS:
                raise RuntimeError(f"the engine has made no progress for {_HANG_SECONDS} s")
            wire.send(stream, wire.Working())
        return future.result()

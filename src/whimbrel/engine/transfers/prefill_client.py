"""A decode server's source of pages: a prefill server, which computes them on demand."""

import logging
import math
import socket
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from io import BufferedIOBase
from time import monotonic
from typing import Any

from whimbrel.core.cache import Key
from whimbrel.core.errors import describe
from whimbrel.engine.transfers.link import Link
from whimbrel.engine.transfers.sources import Found, Read
from whimbrel.ops.tensor import Array
from whimbrel.scheduler.fetches import Lookup
from whimbrel.scheduler.sequence import Sequence
from whimbrel.tiers import wire
from whimbrel.tiers.record import read_record
from whimbrel.tiers.threads import Threads

logger = logging.getLogger(__name__)

_LEAST_TOKENS = 128  # fewer are computed sooner than they are fetched
_RETRY_SECONDS = 5  # after a fault, in which prompts do not wait for the server


class _Refusal(Exception):
    """The server works, but not for this prompt."""


@dataclass
class _Question:
    """A prompt that is being computed, with the sequences that wait for it."""

    askers: list[Sequence]
    found: Future[Found] = field(default_factory=Future)


class PrefillClient:
    """A `Source`. Whatever fails is logged and is a miss, so the engine computes that prompt."""

    may_hang = False  # the server is heard from while it works, or else given up

    def __init__(self, link: Link, peer: wire.Peer) -> None:
        self._link, self._peer = link, peer
        self._questions: dict[tuple[bytes, ...], _Question] = {}  # by the names of their pages
        self._reader = Threads("transfer")
        self._failed_at, self._fault = -math.inf, ""

    def find(self, lookup: Lookup, names: list[bytes]) -> Future[Found]:
        asker, request = lookup.sequence, lookup.sequence.request
        self._questions = {key: it for key, it in self._questions.items() if not it.found.done()}
        if question := self._questions.get(tuple(names)):
            question.askers.append(asker)
            return question.found
        question = self._questions[tuple(names)] = _Question([asker])
        is_short = asker.reusable - asker.planned < _LEAST_TOKENS
        if is_short or request.adapter_digest or self._has_just_failed:
            question.found.set_result(Found(set()))
        else:
            prompt = list(asker.tokens), request.cache_salt, request.media, request.borders
            prefill = wire.Prefill(lookup.keys, *prompt, request.params.priority)
            ask = partial(self._ask, prefill, question)
            threading.Thread(target=ask, name="whimbrel-prefill", daemon=True).start()
        return question.found

    def read(self, keys: list[Key]) -> Iterator[Read]:
        pages = self._pull(keys)
        try:
            for _ in keys:
                yield self._reader.submit(lambda: next(pages, None))
        finally:
            self._reader.submit(pages.close)

    @property
    def _has_just_failed(self) -> bool:
        return monotonic() < self._failed_at + _RETRY_SECONDS

    def _ask(self, prefill: wire.Prefill, question: _Question) -> None:
        """Wait for the prompt. If all of its askers leave, hanging up cancels it."""
        found = Found(set())
        with self._tolerating(), self._connected(prefill) as stream:
            while any(each.status == "waiting" for each in question.askers):
                if reply := _reply(stream, wire.Prefilled):
                    if not reply.keys:
                        raise _Refusal("its cache has kept none of a prompt's pages")
                    names = {self._link.name(*key) for key in reply.keys}
                    found = Found(names, reply.cached_tokens)
                    self._note_fault("")
                    break
        question.found.set_result(found)

    def _pull(self, keys: list[Key]) -> Generator[Array, None, None]:
        link, left = self._link, deque(keys)
        if self._has_just_failed:
            return
        with self._tolerating(), self._connected(wire.Pull(keys)) as stream:
            while left:
                pages = _reply(stream, wire.Pages)
                for _ in range(pages.count if pages else 0):
                    group, hash = left.popleft()
                    yield read_record(stream, link.name(group, hash), link.device.sizes[group])

    @contextmanager
    def _connected(self, question: wire.Message) -> Iterator[BufferedIOBase]:
        with (
            socket.create_connection(self._peer.address, wire.SILENCE_SECONDS) as plain,
            self._peer.tls.wrap(plain) as connection,
            connection.makefile("rwb") as stream,
        ):
            if wire.receive(stream, wire.Hello).identity != self._link.identity:
                raise ConnectionError("its weights, flags, hardware or build differ from ours")
            wire.send(stream, question)
            yield stream

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except _Refusal as error:
            self._note_fault(str(error))
        except Exception as error:
            self._failed_at = monotonic()
            self._note_fault(describe(error))

    def _note_fault(self, fault: str) -> None:
        """Log when the server begins to fail, fails in another way, or works again."""
        if fault and fault != self._fault:
            logger.warning("prompts are computed here, as the prefill server fails: %s", fault)
        elif self._fault and not fault:
            logger.info("the prefill server works again")
        self._fault = fault


def _reply(stream: BufferedIOBase, kind: type[wire.Message]) -> Any:
    """The next message, which is of `kind`, or `None` if the server is still at work."""
    reply = wire.receive(stream, kind | wire.Working | wire.Refused)
    if isinstance(reply, wire.Refused):
        raise _Refusal(reply.reason)
    return reply if isinstance(reply, kind) else None

"""One HTTP/1.1 connection: uvicorn's, with limits on its headers, its time and their number."""

import asyncio
import math
import resource
from collections import OrderedDict
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from whimbrel.server import limits
from whimbrel.server.errors import ApiError
from whimbrel.server.exchange import error_response

_CHECKS = 12  # for a stall, in the time that it may last
_OTHER_FILES = 64  # descriptors that are kept for all but connections


class ConnectionLimit:
    """How many connections a server may have, and those that wait for a client, longest first."""

    def __init__(self) -> None:
        self.waiting: OrderedDict[Connection, None] = OrderedDict()
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        usable = math.inf if files == resource.RLIM_INFINITY else files - _OTHER_FILES
        self.most = min(limits.MAX_CONNECTIONS, usable)


class Connection(HttpToolsProtocol):
    """Drops a client that stalls or sends too much, and ignores offers to change the protocol."""

    def __init__(self, limit: ConnectionLimit, **options: Any) -> None:
        super().__init__(**options)
        self._limit = limit
        self._deadline = math.inf  # for the client's next bytes
        self._unparsed = 0  # bytes since the last head or piece of body, which the parser keeps
        self._closes_after_body = False
        self._unsent, self._last_sent = 0, self.loop.time()
        self._refusal = ApiError(400, "the request is not valid HTTP/1.1")

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait_for_client()
        self._timer = self.loop.call_later(limits.STALL_SECONDS / _CHECKS, self._check_progress)
        if len(self.connections) > (most := self._limit.most):
            # Or silent connections could keep everyone else out.
            oldest = next(iter(self._limit.waiting))
            oldest._refuse(ApiError(503, f"the server has {most} connections open: try again"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._stop_waiting()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._unparsed += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self._refuse(self._refusal)
        else:
            if self._unparsed > limits.MAX_HEADER_BYTES:
                self._refuse(_headers_too_large())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._wait_for_client()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == limits.MAX_HEADERS:
            self._stop_parser(_headers_too_large())
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        if len(self.url) + sum(len(k) + len(v) for k, v in self.headers) > limits.MAX_HEADER_BYTES:
            self._stop_parser(_headers_too_large())
        if len(self.pipeline) == limits.MAX_PIPELINED:
            self._stop_parser(ApiError(429, "too many requests are pipelined"))
        if self.parser.get_method() == b"CONNECT":
            self._stop_parser(ApiError(405, "this server is not a proxy"))
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._wait_for_client()
        # To close while a body arrives would reset the connection, and lose an early refusal.
        self._closes_after_body = not (self.cycle.keep_alive or self.expect_100_continue)
        self.cycle.keep_alive |= self._closes_after_body

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        earned = self._deadline + len(body) / limits.SLOWEST_UPLOAD
        self._wait_for_client(min(earned - self.loop.time(), limits.STALL_SECONDS))
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self.cycle.keep_alive &= not self._closes_after_body
        if not self.cycle.response_complete:
            self._stop_waiting()
        elif not self.cycle.keep_alive:
            self.transport.close()
        else:
            self._wait_for_client(self.timeout_keep_alive)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and self._deadline == math.inf:
            self._wait_for_client(self.timeout_keep_alive)

    def _parse(self, data: bytes) -> bytes:
        """Feed the parser, and return what must be fed again.

        The parser skips the body of a request that offers an upgrade, such as to h2c. So a new one
        is given that request without its offer.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def _stop_parser(self, error: ApiError) -> None:
        self._refusal = error  # the parser hides what its callbacks raise
        raise error

    def _wait_for_client(self, seconds: float | None = None) -> None:
        self._deadline = self.loop.time() + (limits.STALL_SECONDS if seconds is None else seconds)
        self._limit.waiting[self] = None
        self._limit.waiting.move_to_end(self)

    def _stop_waiting(self) -> None:
        self._deadline = math.inf
        self._limit.waiting.pop(self, None)

    def _check_progress(self) -> None:
        now, unsent, patience = self.loop.time(), self._unsent, limits.STALL_SECONDS
        self._timer = self.loop.call_later(patience / _CHECKS, self._check_progress)
        self._unsent = self.transport.get_write_buffer_size()
        if not self._unsent or self._unsent != unsent:
            self._last_sent = now
        if self.pipeline:  # reading is paused, which is not the client's fault
            self._deadline = max(self._deadline, now + patience)
        if now - self._last_sent > patience:
            self.transport.abort()
        elif now > self._deadline:
            self._refuse(
                ApiError(408, f"the request stalled, or came too slowly, for {patience} s")
            )

    def _refuse(self, error: ApiError) -> None:
        """Close the connection, after a reply with `error` unless another one has begun."""
        self._stop_waiting()
        self.connections.discard(self)
        if self._may_reply():
            body = error_response(error, (self.scope or {}).get("path", "")).body
            status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"
            head = status, "content-type: application/json", f"content-length: {len(body)}"
            self.transport.write("\r\n".join([*head, "connection: close\r\n\r\n"]).encode() + body)
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()

    def _may_reply(self) -> bool:
        """Whether what we write now would be read as the reply to the latest request."""
        if self.transport.is_closing() or self.pipeline:
            return False
        if self.cycle is None:
            return True
        is_latest = self.cycle.scope is self.scope
        return not self.cycle.response_started if is_latest else self.cycle.response_complete


def _headers_too_large() -> ApiError:
    most = f"{limits.MAX_HEADER_BYTES // 1024} KiB, or {limits.MAX_HEADERS} lines"
    return ApiError(431, f"the request's address and headers have more than {most}")

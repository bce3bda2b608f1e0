"""Clients that stall, send too much, or offer another protocol; and an engine that hangs."""

import http.client
import json
import os
import signal
import socket
import time
from contextlib import ExitStack, closing, suppress

import pytest

from tests.support.serving import PATIENCE, serving, until
from whimbrel.server import limits

BODY = b'{"prompt": "Hello", "max_tokens": 1}'
MOST_CONNECTIONS = 20
# Short limits, and a prompt of token 13 whose one step takes longer than a hang.
IMPATIENT = f"""
import time
from whimbrel.runner.runner import Runner
from whimbrel.layers import linear
from whimbrel.server import limits

limits.STALL_SECONDS, limits.HANG_SECONDS, limits.MAX_CONNECTIONS = 1, 3, {MOST_CONNECTIONS}
launch, note = Runner.launch, linear.note_progress

def slow_on_13(self, plan, *rest):
    is_slow = any(new.request.prompt == [13] for new in plan.new_requests)
    linear.note_progress = (lambda: (time.sleep(1.3), note())) if is_slow else note
    return launch(self, plan, *rest)

Runner.launch = slow_on_13
"""


@pytest.fixture(scope="module")
def impatient(babbler_folder, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("impatient")).joinpath("sitecustomize.py").write_text(
        IMPATIENT
    )
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with serving(babbler_folder, "--threads=1", PYTHONPATH=path) as server:
        yield server
        assert "Traceback" not in server.log


def head(*more, length=None):
    length = len(BODY) if length is None else length
    lines = "POST /v1/completions HTTP/1.1", "host: localhost", f"content-length: {length}"
    return "\r\n".join([*lines, *more, "", ""]).encode()


def connect(server, sent=b""):
    link = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), PATIENCE)
    with suppress(ConnectionError):
        link.sendall(sent)
    return link


def reply_on(link):
    with closing(http.client.HTTPResponse(link)) as reply:
        reply.begin()
        return reply.status, json.load(reply)


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        (["cookie: " + "x" * (limits.MAX_HEADER_BYTES - 100)], 200),
        (["cookie: " + "x" * limits.MAX_HEADER_BYTES], 431),
        (["a: b"] * (limits.MAX_HEADERS - 2), 200),
        (["a: b"] * (limits.MAX_HEADERS - 1), 431),
        (["no colon"], 400),
    ],
    ids=["long", "too long", "many", "too many", "malformed"],
)
def test_headers(babbler, lines, status):
    with connect(babbler, head(*lines) + BODY) as link:
        assert reply_on(link)[0] == status


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\na: ",
        b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\na: ",
    ],
    ids=["address", "header", "trailer"],
)
def test_a_line_that_never_ends_is_not_kept(babbler, start):
    with connect(babbler, start) as link, pytest.raises(ConnectionError):
        for _ in range(64):
            link.sendall(b"x" * 2**20)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_offer_of_h2c_is_ignored(babbler, is_chunked):
    offer = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAMAAABk",
    }
    with closing(
        babbler.send("/v1/completions", iter([BODY]) if is_chunked else BODY, offer)
    ) as link:
        assert json.load(link.getresponse())["choices"]
        link.request("GET", "/health", headers=offer)
        assert link.getresponse().status == 200


def test_a_413_reaches_a_client_that_asks_to_close(babbler):
    with connect(babbler) as link:
        link.sendall(head("connection: close", length=40 * 2**20) + bytes(40 * 2**20))
        assert reply_on(link)[0] == 413
        assert link.recv(1) == b""


def test_pipelined_requests_are_answered_but_not_without_end(babbler):
    def statuses(count):
        request = b"GET /health HTTP/1.1\r\n\r\n"
        last = b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n"
        with connect(babbler, request * (count - 1) + last) as link, link.makefile("rb") as replies:
            return replies.read().count(b"200 OK")

    assert (statuses(limits.MAX_PIPELINED + 1), statuses(100)) == (limits.MAX_PIPELINED + 1, 0)


@pytest.mark.slow
def test_stalled_clients_are_dropped(impatient):
    with ExitStack() as stack:
        starts = b"", head()[:30], head() + BODY[:5], head(length=10**6)
        *stalled, dripping = (stack.enter_context(connect(impatient, it)) for it in starts)
        with pytest.raises(ConnectionError):
            for _ in range(10 * PATIENCE):
                dripping.sendall(b" ")
                time.sleep(0.1)
        assert [reply_on(link)[0] for link in stalled] == [408] * 3


@pytest.mark.slow
def test_a_slow_but_steady_upload_is_served(impatient):
    with connect(impatient, head(length=len(BODY) + 20 * 1024)) as link:
        for _ in range(20):
            link.sendall(b" " * 1024)
            time.sleep(0.1)
        link.sendall(BODY)
        assert reply_on(link)[0] == 200


@pytest.mark.slow
def test_a_client_that_never_reads_is_dropped(impatient):
    body = {"prompt": "a" * 1000, "n": 32, "max_tokens": 0, "echo": True, "logprobs": 20}
    with closing(impatient.send("/v1/completions", body)) as link:
        link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        reply = link.getresponse()
        until(lambda: not impatient.metric("request_memory_bytes"))
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            reply.read()


@pytest.mark.slow
def test_silent_connections_give_way_to_new_ones(impatient):
    with ExitStack() as stack:
        links = [stack.enter_context(connect(impatient)) for _ in range(MOST_CONNECTIONS)]
        assert impatient.call("/health").status == 200
        status, said = reply_on(links[0])
        assert status == 503 and f"{MOST_CONNECTIONS} connections" in said["error"]["message"]


@pytest.mark.slow
def test_health_tells_a_hang_from_a_slow_step(impatient):
    assert impatient.post("/v1/completions", prompt=[13], max_tokens=1)["choices"]
    assert "no progress" not in impatient.log
    os.kill(impatient.engine_pid, signal.SIGSTOP)
    with connect(impatient, head() + BODY) as link:
        try:
            until(lambda: impatient.call("/health").status == 503)
        finally:
            os.kill(impatient.engine_pid, signal.SIGCONT)
        assert reply_on(link)[0] == 200
    until(lambda: impatient.call("/health").status == 200)

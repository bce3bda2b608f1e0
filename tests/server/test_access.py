"""Where the API key comes from, and which web pages may call a server that has none."""

import asyncio
import json
import os

import pytest
from starlette.responses import Response

from tests.support.serving import serving, whimbrel
from whimbrel.cli.serve import _find_key
from whimbrel.server.guard import OriginGuard

OURS, THEIRS = "WHIMBREL_API_KEY", "VLLM_API_KEY"


@pytest.mark.parametrize("variable", [OURS, THEIRS])
def test_an_empty_key_variable_starts_no_server(variable):
    result = whimbrel("serve", "./no-model", env=os.environ | {variable: ""})
    assert (result.returncode, result.stderr.split(";")[0]) == (1, f"error: {variable} is empty")


def test_the_flag_wins_and_then_our_variable(monkeypatch):
    monkeypatch.setenv(THEIRS, "third\n")
    assert _find_key(None) == "third"
    monkeypatch.setenv(OURS, "second")
    assert (_find_key("first"), _find_key(None)) == ("first", "second")


def test_vllms_variable_guards_the_server(babbler_folder):
    with serving(babbler_folder, VLLM_API_KEY="tide") as server:
        assert server.call("/v1/models").status == 401
        headers = {"authorization": "Bearer tide", "origin": "https://other.test"}
        assert server.call("/v1/models", headers=headers).status == 200


def test_a_foreign_page_cannot_drive_an_open_server(babbler):
    body, before = {"prompt": "Hi", "max_tokens": 1}, babbler.metric("requests_total")
    reply = babbler.call("/v1/completions", body, {"origin": "https://other.test"})
    assert reply.status == 403
    assert "--allowed-origins" in json.loads(reply.data)["error"]["message"]
    assert babbler.metric("requests_total") == before
    assert babbler.call("/v1/completions", body, {"origin": babbler.url}).status == 200


def status(headers, local="127.0.0.1", allowed=()):
    sent = []

    async def send(message):
        sent.append(message)

    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "GET", "path": "/", "headers": pairs, "server": (local, 80)}
    asyncio.run(OriginGuard(Response(), allowed)(scope, None, send))
    return sent[0]["status"]


@pytest.mark.parametrize(
    ("origin", "host", "local", "expected"),
    [
        ("http://localhost:80", "localhost:80", "127.0.0.1", 200),
        ("http://[::1]:80", "[::1]:80", "::1", 200),
        ("http://0.0.0.0:80", "0.0.0.0:80", "127.0.0.1", 200),
        ("http://box:80", "box:80", "192.0.2.1", 200),
        ("http://localhost:3000", "localhost:80", "127.0.0.1", 403),
        ("null", "localhost:80", "127.0.0.1", 403),
        ("http://other.test", "localhost:80", "192.0.2.1", 403),  # a container's published port
        ("http://rebound.test:80", "rebound.test:80", "127.0.0.1", 403),
        ("http://rebound.test:80", "rebound.test:80", "::ffff:127.0.0.1", 403),
        ("http://localhost.rebound.test", "localhost.rebound.test", "127.0.0.1", 403),
    ],
)
def test_origins(origin, host, local, expected):
    headers = {"origin": origin, "host": host}
    assert status(headers, local) == expected
    assert status(headers, local, [origin]) == status(headers, local, ["*"]) == 200


def test_a_rebound_page_cannot_read():
    browser = {"host": "rebound.test:80", "accept-language": "en", "x-forwarded-for": "192.0.2.1"}
    assert status(browser) == 403
    assert status(browser | {"host": "localhost:80"}) == status(browser, "192.0.2.1") == 200
    assert status(browser | {"sec-fetch-mode": "cors"}) == 200  # Node, or behind an HTTPS proxy
    assert status(browser, allowed=["http://rebound.test:8080"]) == 200  # behind a plain one


def test_proxies_are_served():
    assert status({"host": "llm.test"}) == 200
    page = {"host": "upstream", "origin": "https://llm.test"}
    assert status(page | {"sec-fetch-site": "same-origin"}) == 200
    assert status(page | {"sec-fetch-site": "same-site"}) == 403

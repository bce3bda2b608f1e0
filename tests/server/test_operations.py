"""Draining, request ids, logs and HTTPS."""

import json
import logging
import os
import signal
import ssl
import subprocess
import sys
from contextlib import closing
from http.client import HTTPSConnection

import anthropic
import pytest

from tests.support.serving import serving, until, whimbrel
from whimbrel import cli
from whimbrel.cli import tls
from whimbrel.core import logs
from whimbrel.core.errors import SettingsError

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


def is_ready(server):
    try:
        return server.call("/health").status == 200
    except ConnectionError:
        return False


def test_sigterm_drains_and_the_json_log_tells_of_it(babbler_folder):
    body = {"prompt": [5, 6], "max_tokens": 50, "ignore_eos": True}
    with serving(babbler_folder, "--threads=1", "--log-format=json") as server:
        server.call("/v1/%0Aforged", headers={"x-request-id": 'a"b'})
        os.kill(server.engine_pid, signal.SIGSTOP)  # so that the answer outlasts the signal
        try:
            busy = server.send("/v1/completions", body, {"x-request-id": "slow"})
            until(lambda: server.metric("requests_waiting"))
            for pid in server.process.pid, server.engine_pid:  # as systemd does
                os.kill(pid, signal.SIGTERM)
            until(lambda: "draining" in server.log and not is_ready(server))
        finally:
            os.kill(server.engine_pid, signal.SIGCONT)
        with closing(busy):
            assert json.load(busy.getresponse())["usage"]["completion_tokens"] == 50
        assert server.process.wait(10) == 0
        records = [json.loads(line) for line in server.log.splitlines()]

    messages = [record["message"] for record in records]
    assert "draining: 1 open answers have 30 s to finish" in messages
    assert any(message.startswith("weights:") for message in messages)  # the engine's process
    by_id = {record.get("request_id"): record for record in records}
    assert (by_id['a"b']["path"], by_id['a"b']["status"]) == ("/v1/\nforged", 404)
    counts = {"level": "info", "prompt_tokens": 2, "completion_tokens": 50, "cut_off": False}
    assert by_id["slow"].items() >= counts.items()


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        ("/v1/chat/completions", CHAT, {}),
        ("/v1/chat/completions", CHAT | {"stream": True}, {}),
        ("/v1/chat/completions", CHAT | {"temperature": -1}, {}),
        ("/v1/chat/completions", CHAT, {"origin": "http://other.test"}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}, {}),
        ("/v1/audio/transcriptions", {}, {}),
    ],
)
def test_each_reply_has_an_id_that_the_log_shows_once(babbler, request, path, body, headers):
    mine = request.node.name
    ids = [
        babbler.call(path, body, headers | more).getheader("x-request-id")
        for more in ({}, {}, {"x-request-id": mine})
    ]
    assert len(set(ids)) == 3 and ids[2] == mine
    until(lambda: f"[{mine}]" in babbler.log)
    assert [babbler.log.count(f"\n[{id}] {path}: ") for id in ids] == [1, 1, 1]


def test_the_official_clients_find_the_id(babbler):
    headers = {"X-Request-Id": "mine"}
    assert (
        babbler.openai.chat.completions.create(**CHAT, extra_headers=headers)._request_id == "mine"
    )
    with pytest.raises(anthropic.NotFoundError) as raised:
        babbler.anthropic.messages.create(**CHAT | {"model": "other"}, extra_headers=headers)
    assert raised.value.request_id == "mine"


@pytest.mark.parametrize("given", ["", "two words", "caf\xe9\x9b", "x" * 201])
def test_an_id_that_is_not_plain_is_replaced(babbler, given):
    reply = babbler.call("/health", headers={"x-request-id": given})
    assert reply.getheader("x-request-id").startswith("req_")


def test_a_request_cannot_write_its_own_lines_in_the_log():
    try:
        raise ValueError("one\ntwo\x1b[2J")
    except ValueError:
        record = logging.makeLogRecord({"msg": "a\nb\u2028c", "exc_info": sys.exc_info()})
    token = logs.request_id.set("id")
    lines = logs._TextFormatter().format(record).split("\n")
    logs.request_id.reset(token)
    assert lines[0] == r"[id] 'a\nb\u2028c'"
    assert all(line.startswith("[id] ") and line.isprintable() for line in lines)


def test_the_level_hides_all_but_the_error_that_ends_the_start(babbler_folder):
    flags = ["--port=0", "--log-level=ERROR", "--log-format=json", "--max-model-len=99999"]
    result = whimbrel("serve", babbler_folder, *flags)
    assert result.returncode == 1 and json.loads(result.stderr)["level"] == "critical"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """A folder with a self-signed certificate for loopback, its key, and that key encrypted."""
    folder = tmp_path_factory.mktemp("pems")
    for command in (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key -out cert",
        "pkey -in key -aes128 -passout pass:sesame -out locked",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


def test_https_with_client_certificates_and_no_request_log(babbler_folder, pems, monkeypatch):
    monkeypatch.chdir(pems)
    flags = ["--ssl-certfile=cert", "--ssl-keyfile=key", "--ssl-ca-certs=cert", "--ssl-cert-reqs=2"]
    context = ssl.create_default_context(cafile="cert")
    with serving(babbler_folder, "--threads=1", "--no-log-requests", *flags) as server:

        def status(path):
            address = server.url.removeprefix("https://")
            with closing(HTTPSConnection(address, context=context)) as connection:
                connection.request("POST", path, json.dumps(CHAT))
                return connection.getresponse().status

        with pytest.raises((ssl.SSLError, ConnectionError)):
            status("/v1/messages")
        context.load_cert_chain("cert", "key")
        assert [status("/v1/messages"), status("/v1/absent")] == [200, 404]
        assert "/v1/" not in server.log and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ssl-keyfile=key", "need --ssl-certfile"),
        ("--ssl-certfile=", "cannot use --ssl-certfile"),
        ("--ssl-certfile=cert --ssl-keyfile=absent", "--ssl-keyfile absent: No such file"),
        ("--ssl-certfile=cert --ssl-keyfile=locked", "encrypted"),
        ("--ssl-certfile=cert --ssl-keyfile=key --ssl-cert-reqs=2", "needs --ssl-ca-certs"),
        ("--ssl-certfile=cert --ssl-keyfile=key --ssl-ca-certs=key", "use --ssl-ca-certs key"),
    ],
)
def test_a_bad_tls_flag_is_named(pems, monkeypatch, flags, cause):
    monkeypatch.chdir(pems)
    with pytest.raises(SettingsError, match=cause):
        tls.load_context(cli.parse(["serve", "model", *flags.split()]))

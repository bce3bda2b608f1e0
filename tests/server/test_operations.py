"""Draining, request ids, logs, metrics, HTTPS and containers."""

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
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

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
    flags = "--threads=1", "--log-format=json"
    with serving(babbler_folder, *flags, KUBERNETES_SERVICE_HOST="127.0.0.1") as server:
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
    assert any("this container, give --host" in message for message in messages)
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


def test_the_log_never_shows_the_id_of_a_stored_response(babbler):
    id = babbler.post("/v1/responses", input="Hi", max_output_tokens=2)["id"]
    with pytest.raises(openai.NotFoundError):
        babbler.openai.responses.retrieve(id, extra_headers={"X-Request-Id": "retrieval"})
    until(lambda: "[retrieval] /v1/responses/resp_" in babbler.log)
    assert id not in babbler.log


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


def vllm_metrics(server):
    """The samples that a query for the model finds, by name and any `finished_reason`."""
    families = text_string_to_metric_families(server.call("/metrics").data.decode())
    return {
        sample.name.removeprefix("vllm:") + sample.labels.get("finished_reason", ""): sample.value
        for family in families
        for sample in family.samples
        if sample.name.startswith("vllm:") and sample.labels["model_name"] == "m"
    }


def test_vllms_metrics_count_each_answer(babbler):
    babbler.wait_until_idle()
    before = vllm_metrics(babbler)
    babbler.post("/v1/completions", prompt=[7] * 9, n=2, max_tokens=5, ignore_eos=True)
    added = {name: value - before[name] for name, value in vllm_metrics(babbler).items()}

    phases = [f"request_{phase}_time" for phase in ("queue", "prefill", "decode")]
    times = [*phases, "e2e_request_latency", "time_to_first_token", "request_time_per_output_token"]
    wanted = {f"{name}_seconds_count": 2 for name in times} | {
        "inter_token_latency_seconds_count": 8,
        "prompt_tokens_total": 9,
        "generation_tokens_total": 10,
        "request_success_totallength": 2,
        "request_success_totalstop": 0,
        "request_prompt_tokens_sum": 18,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 5,
    }
    assert {name: added[name] for name in wanted} == wanted
    parts = [added[f"{phase}_seconds_sum"] for phase in phases]
    assert min(parts) > 0 and sum(parts) == pytest.approx(added["e2e_request_latency_seconds_sum"])


def test_vllms_gauges_show_the_load(babbler):
    body = {"prompt": ["a"] * 999, "ignore_eos": True}
    with closing(babbler.send("/v1/completions", body)):
        busy = until(lambda: (now := vllm_metrics(babbler))["num_requests_running"] and now)
    assert busy["num_requests_waiting"] > 0 and 0 < busy["kv_cache_usage_perc"] <= 1
    babbler.wait_until_idle()
    assert vllm_metrics(babbler)["kv_cache_usage_perc"] == 0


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

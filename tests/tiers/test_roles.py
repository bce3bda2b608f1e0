"""A decode engine or server beside a real prefill server, over loopback."""

import logging
import os
import re
import signal
import socket
import ssl
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import toy
from tests.support.engine import Answer, open_engine, random_prompt, run
from tests.support.serving import PATIENCE, serving, until, whimbrel
from tests.support.tiers import PARAMS
from tests.support.tiny import HYBRID
from tests.support.vision import SCORED, asking, picture, scores
from whimbrel import LLM, SamplingParams, WhimbrelError
from whimbrel.core.request import Request
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.transfers import prefill_client
from whimbrel.tiers import wire

ONE = {"device": "cpu", "threads": 1}
PROMPT = random_prompt(200)
LAST_PAGE = 200 % 32
SLOW = {"prompt": [7] * 120_000, "max_tokens": 1}  # its prefill takes minutes


def make_key(folder):
    """Runs the command of docs/scaling.md."""
    command = "req -x509 -newkey ed25519 -nodes -subj /CN=whimbrel -days 3650"
    command += " -keyout transfer.pem -out transfer.pem"
    subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return str(folder / "transfer.pem")


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    return make_key(tmp_path_factory.mktemp("key"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("model"), context=2**17)


def in_role(role, model, key, port, *flags):
    address = f"--transfer-address=127.0.0.1:{port}"
    own = f"--role={role}", address, f"--transfer-key={key}", "--device=cpu", "--threads=1"
    return serving(model, *own, *flags)


@contextmanager
def prefilling(model, key, *flags, port=0):
    with in_role("prefill", model, key, port, *flags) as server:
        server.port = int(re.search(r"transfer port: (\d+)", server.log)[1])
        yield server


@pytest.fixture(scope="module")
def prefill(model, key):
    with prefilling(model, key) as server:
        yield server


def decode_flags(key, port):
    return {"role": "decode", "transfer_address": f"127.0.0.1:{port}", "transfer_key": key}


def decoding(model, key, port, **flags):
    return closing(open_engine(model, **ONE | decode_flags(key, port) | flags))


def alone(model, prompt=PROMPT):
    with closing(open_engine(model, **ONE)) as engine:
        return run(engine, [prompt], **PARAMS)[0]


def answer_of(engine, prompt=PROMPT, **request):
    """Returns the answer, and the prompt tokens that this engine computed."""
    answer, computed = Answer(), 0
    engine.add(Request(10**9, prompt, SamplingParams(**PARAMS), **request))
    while engine.busy:
        for output in engine.step():
            answer.take(output)
        computed += engine.prefill_tokens
    assert not any(group.pool.in_use for group in engine._scheduler.groups)
    return answer, computed


@pytest.mark.parametrize(
    "kind",
    [HYBRID, *(pytest.param(it, marks=pytest.mark.slow) for it in ["gemma2", "deepseek_v4"])],
)
def test_every_kind_of_cache_gives_the_bits_of_one_server(tiny, key, kind):
    folder = tiny(kind)
    toy.byte_tokenizer().save(str(folder / "tokenizer.json"))
    with prefilling(folder, key) as server, decoding(folder, key, server.port) as engine:
        assert answer_of(engine) == (alone(folder), LAST_PAGE)


@pytest.mark.slow
def test_images_go_to_the_prefill_server(vision, key, monkeypatch):
    model = vision("qwen3_vl")
    chat = asking("Is", picture(75, 41, 0), "a bird on the mud, or is it not one? " * 9)
    with model.open() as llm:
        (expected,) = llm.chat(chat, SCORED, use_tqdm=False)
        settings = llm._client.settings
    with prefilling(model.folder, key, f"--dtype={settings.dtype}") as server:
        flags = vars(settings) | decode_flags(key, server.port)
        monkeypatch.setattr("whimbrel.llm._engine_settings", lambda _: EngineSettings(**flags))
        for is_cached in False, True:  # on the prefill server
            with model.open() as llm:
                (result,) = llm.chat(chat, SCORED, use_tqdm=False)
            assert scores(result) == scores(expected)
            assert (result.num_cached_tokens >= 128) == is_cached


def test_hits_on_either_server_count_as_cached(model, key, prefill):
    prompt = random_prompt(200, seed=1)
    longer, expected = prompt + random_prompt(160, seed=2), alone(model, prompt)
    for cached in 0, 192:
        with decoding(model, key, prefill.port) as engine:
            answer, computed = answer_of(engine, prompt)
            assert (answer, answer.cached_tokens, computed) == (expected, cached, LAST_PAGE)
    with decoding(model, key, prefill.port) as engine:
        assert answer_of(engine, prompt, cache_salt="other")[0].cached_tokens == 0
        answer, computed = answer_of(engine, longer)
        assert (answer, answer.cached_tokens, computed) == (alone(model, longer), 192, 360 % 32)
        assert answer_of(engine, random_prompt(100, seed=3))[1] == 100  # too short to send


def test_the_choices_of_a_prompt_ask_once(model, key, prefill, monkeypatch):
    sent, send = [], wire.send
    monkeypatch.setattr(wire, "send", lambda *given: (sent.append(type(given[1])), send(*given)))
    with decoding(model, key, prefill.port) as engine:
        assert run(engine, [PROMPT] * 5, **PARAMS) == [alone(model)] * 5
    assert sent == [wire.Prefill, wire.Pull]


def test_a_stream_goes_on_while_a_prompt_is_away_and_cancelling_frees_it(model, key, prefill):
    with decoding(model, key, prefill.port) as engine:
        engine.add(Request(-1, SLOW["prompt"], SamplingParams(max_tokens=1)))
        engine.add(Request(-2, PROMPT, SamplingParams(**PARAMS)))
        answer = Answer()
        while not answer.finish_reason:
            for output in engine.step():
                answer.take(output)
        assert answer == alone(model)
        until(lambda: prefill.metric("requests_running"))
        engine.cancel(-1)
        assert not engine.busy
        prefill.wait_until_idle()


def test_other_weights_or_flags_are_never_mixed_in(model, key, prefill, caplog):
    with decoding(model, key, prefill.port, quantization="int8") as engine:
        assert answer_of(engine)[1] == len(PROMPT)
    assert "flags, hardware or build differ" in caplog.text


def test_only_holders_of_the_key_are_heard(model, prefill, tmp_path, caplog):
    other = make_key(tmp_path)
    with decoding(model, other, prefill.port) as engine:  # which does not trust that server
        assert answer_of(engine) == (alone(model), len(PROMPT))
    assert "certificate verify failed" in caplog.text
    for shown in None, other:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if shown:
            context.load_cert_chain(shown)
        with (
            socket.create_connection(("127.0.0.1", prefill.port), PATIENCE) as plain,
            context.wrap_socket(plain) as connection,
            pytest.raises(ssl.SSLError, match="ALERT"),
        ):
            connection.recv(1)
    assert "Traceback" not in prefill.log


def test_a_chain_is_refused(model, key, tmp_path):
    """Its authority would let in other keys."""
    chain = tmp_path / "chain.pem"
    chain.write_text(Path(key).read_text() + Path(make_key(tmp_path)).read_text())
    with pytest.raises(WhimbrelError, match="one certificate, not a chain"):
        decoding(model, str(chain), 1)


def test_after_a_fault_other_prompts_do_not_wait_in_turn(model, key, prefill, monkeypatch):
    pulls, send = [], wire.send

    def failing(stream, message):
        if isinstance(message, wire.Pull):
            pulls.append(message)
            until(lambda: all(it.found.done() for it in engine.transfers._restorer._asked[:]))
            raise TimeoutError
        send(stream, message)

    monkeypatch.setattr(wire, "send", failing)
    prompts = [random_prompt(200, seed) for seed in (11, 12, 13)]
    with decoding(model, key, prefill.port) as engine:
        answers = run(engine, prompts, **PARAMS)
    assert answers == [alone(model, prompt) for prompt in prompts] and len(pulls) == 1


@pytest.mark.slow
def test_health_tells_an_idle_prefill_engine_from_a_hung_one(model, key, tmp_path, monkeypatch):
    impatient = "from whimbrel.server import limits\nlimits.HANG_SECONDS = 4"
    (tmp_path / "sitecustomize.py").write_text(impatient)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with prefilling(model, key) as idle, prefilling(model, key) as hung:
        os.kill(hung.engine_pid, signal.SIGSTOP)
        until(lambda: "no progress" in hung.log)
        os.kill(hung.engine_pid, signal.SIGKILL)
        assert idle.call("/health").status == 200 and "no progress" not in idle.log


@pytest.mark.parametrize("fault", ["cut", "damaged"])
def test_a_broken_transfer_is_computed_again(model, key, prefill, monkeypatch, caplog, fault):
    read, names = prefill_client.read_record, []

    def breaking(stream, name, size):
        names.append(name)
        if len(names) == 4:
            stream.close() if fault == "cut" else stream.read(1)
        return read(stream, name, size)

    monkeypatch.setattr(prefill_client, "read_record", breaking)
    with decoding(model, key, prefill.port) as engine:
        assert answer_of(engine) == (alone(model), len(PROMPT) - 3 * 32)
    assert "the prefill server fails" in caplog.text


def test_what_a_small_prefill_server_cannot_do_is_computed_here(model, key, monkeypatch, caplog):
    with (
        prefilling(model, key, "--max-total-tokens=256") as server,
        decoding(model, key, server.port) as engine,
    ):
        assert answer_of(engine, random_prompt(300, seed=1))[1] == 300
        assert "past the context limit" in caplog.text
        pull = prefill_client.PrefillClient._pull

        def evicted_first(*given):
            server.post("/v1/completions", prompt=[7] * 255, max_tokens=1)
            yield from pull(*given)

        monkeypatch.setattr(prefill_client.PrefillClient, "_pull", evicted_first)
        assert answer_of(engine) == (alone(model), len(PROMPT))
        assert "evicted pages" in caplog.text


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_prefill_server_costs_only_time(model, key, monkeypatch, caplog, fault):
    caplog.set_level(logging.INFO, "whimbrel")
    monkeypatch.setattr(prefill_client, "_RETRY_SECONDS", 0)
    with prefilling(model, key) as server, decoding(model, key, server.port) as engine:
        with monkeypatch.context() as patch:
            send = wire.send
            patch.setattr(wire, "send", lambda *it: (os.kill(server.engine_pid, fault), send(*it)))
            patch.setattr(wire, "SILENCE_SECONDS", 2)
            assert answer_of(engine) == (alone(model), len(PROMPT))
        with suppress(ProcessLookupError):
            os.kill(server.engine_pid, signal.SIGKILL)
        server.process.wait(PATIENCE)
        with prefilling(model, key, port=server.port):
            assert answer_of(engine, random_prompt(200, seed=1))[1] == LAST_PAGE
    assert "the prefill server fails" in caplog.text and "works again" in caplog.text


def test_two_servers_and_the_death_of_the_decode_server(model, key, prefill):
    body = {"prompt": "wading " * 50, "max_tokens": 8, "seed": 1, "logprobs": 2}
    with in_role("decode", model, key, prefill.port) as server:
        split, whole = (it.post("/v1/completions", **body) for it in (server, prefill))
        assert split["choices"] == whole["choices"]
        cached = [it["usage"]["prompt_tokens_details"]["cached_tokens"] for it in (split, whole)]
        assert cached == [0, 320]
        with closing(server.send("/v1/completions", SLOW)):
            until(lambda: prefill.metric("requests_running"))
            os.kill(server.engine_pid, signal.SIGKILL)
            prefill.wait_until_idle()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"transfer_key": None}, "go together"),
        ({"role": None}, "go together"),
        ({"transfer_address": "8100"}, "HOST:PORT"),
        ({"transfer_address": "https://host:8100"}, "HOST:PORT"),
        ({"transfer_address": "host:99999"}, "HOST:PORT"),
        ({"transfer_key": "missing.pem"}, "missing.pem: No such file"),
        ({"transfer_key": __file__}, "private key, in PEM"),
        ({"tp": 2}, "one rank"),
        ({"enable_sleep_mode": True}, "does not run with"),
        ({"prefix_cache": False}, "needs prefix_cache"),
        ({"cache_dir": "pages"}, "to the prefill server"),
    ],
)
def test_refusals(model, key, flags, message):
    with pytest.raises(WhimbrelError, match=message):
        decoding(model, key, 1, **flags)


def test_a_port_in_use_and_a_role_in_python_are_refused(model, key, prefill):
    flags = f"--transfer-address=127.0.0.1:{prefill.port}", f"--transfer-key={key}"
    result = whimbrel("serve", model, "--port=0", "--role=prefill", *flags)
    assert result.returncode and "Address already in use" in result.stderr
    with pytest.raises(WhimbrelError, match="for whimbrel serve"):
        LLM(model, **decode_flags(key, prefill.port))

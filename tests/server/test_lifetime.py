"""Starting, guarding and ending a server."""

import json
import os
import re
import signal
import socket
from contextlib import closing

import anthropic
import openai
import pytest

from tests.support import toy
from tests.support.serving import is_alive, serving, until, whimbrel

LONG = {"prompt": ["a"] * 999, "ignore_eos": True}


def test_the_log_gives_each_phase_and_the_plan(babbler):
    phases = r"files and tokenizer: .* s", r"weights: .* s", r"cache: 4096 tokens in \d+ MiB"
    for line in (
        *phases,
        "plan: a context of 4096 tokens",
        r"ready in .* s at http://127\.0\.0\.1",
    ):
        assert re.search(f"^{line}", babbler.log, re.MULTILINE)


def test_when_the_engine_dies_everything_fails(babbler_folder):
    with (
        serving(babbler_folder) as server,
        closing(server.send("/v1/completions", LONG | {"stream": True})) as streamed,
        closing(server.send("/v1/completions", LONG)) as whole,
    ):
        until(lambda: server.metric("requests_waiting") > 999)
        os.kill(server.engine_pid, signal.SIGKILL)
        assert whole.getresponse().status == 503
        assert server.call("/health").status == 503
        assert server.call("/v1/completions", {"prompt": "a"}).status == 503
        assert b"has died" in streamed.getresponse().read()[-200:]
        assert server.process.wait(10) == 1
        assert "Traceback" not in server.log


FAILING_STEP = """
from whimbrel.core.errors import SettingsError
from whimbrel.engine import Engine

def step(_):
    raise SettingsError("the GPU is full")

Engine.step = step
"""


def test_the_log_says_why_a_step_ended_the_engine(babbler_folder, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAILING_STEP)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serving(babbler_folder) as server:
        assert server.call("/v1/completions", {"prompt": "a"}).status == 503
        assert "the GPU is full" in server.log


FAILING_PROMPT = """
from whimbrel.runner.runner import Runner

launch = Runner.launch

def fail_on_13(self, plan, masks):
    if any(new.request.prompt == [13] for new in plan.new_requests):
        raise MemoryError("no room")
    return launch(self, plan, masks)

Runner.launch = fail_on_13
"""


def test_a_step_that_raises_leaves_the_server_up(babbler_folder, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAILING_PROMPT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with serving(babbler_folder, "--threads=1") as server:
        reply = server.call("/v1/completions", {"prompt": [13], "guided_regex": "ab"})
        assert reply.status == 500 and b"MemoryError: no room" in reply.data
        assert b"no room" in server.call("/v1/completions", {"prompt": [13], "stream": True}).data
        assert server.post("/v1/completions", prompt=[14], max_tokens=2)["choices"]
        server.wait_until_idle()
        assert server.call("/health").status == 200 and "fail_on_13" in server.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=str)
def test_a_signal_ends_every_process(babbler_folder, number):
    flags = ["--drain-timeout=1"] if number == signal.SIGTERM else []
    with (
        serving(babbler_folder, *flags) as server,
        closing(server.send("/v1/completions", LONG)) as busy,
    ):
        until(lambda: server.metric("requests_running"))
        os.killpg(server.process.pid, number)  # as a terminal does
        status = server.process.wait(10)
        until(lambda: not is_alive(server.engine_pid))
        if number != signal.SIGKILL:
            assert (status, busy.getresponse().status) == (0, 503)
            assert "Traceback" not in server.log


def test_failures_to_start_are_one_line(babbler_folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = whimbrel("serve", babbler_folder, "--port", taken.getsockname()[1])
    (toy.babbler(tmp_path) / "model.safetensors").write_bytes(b"broken")
    broken = whimbrel("serve", tmp_path, "--port=0")
    for result, cause in ((busy, "in use"), (broken, "model.safetensors")):
        assert result.returncode == 1 and "Traceback" not in result.stderr
        assert re.fullmatch(f"error: .*{cause}.*", result.stderr.splitlines()[-1])


class TestGuarded:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        folder = toy.babbler(tmp_path_factory.mktemp("guarded"))
        (folder / "generation_config.json").write_text('{"top_k": 1}')
        (folder / "mine.txt").write_text("Q: {{ messages[0].content }}", "utf-16")
        flags = ["--allowed-origins=http://app.test", "--chat-template", folder / "mine.txt"]
        with serving(folder, *flags, WHIMBREL_API_KEY="sesame") as server:
            yield server

    def post(self, server, path, **body):
        return json.loads(server.call(path, body, {"x-api-key": "sesame"}).data)

    def test_the_key(self, server):
        hello = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
        with pytest.raises(openai.AuthenticationError):
            server.openai.models.list()
        with pytest.raises(anthropic.AuthenticationError):
            server.anthropic.messages.count_tokens(**hello)
        assert server.openai.with_options(api_key="sesame").models.list().data
        assert server.anthropic.with_options(api_key="sesame").messages.count_tokens(**hello)
        paths = "/", "/health", "/metrics", "/openapi.json", "/tokenize", "/health/../v1/models"
        assert [server.call(path).status for path in paths] == [200] * 3 + [401] * 3
        assert "sesame" not in server.log

    def test_only_named_origins_are_allowed(self, server, babbler):
        def allowed(server, origin):
            headers = {"origin": origin, "access-control-request-method": "POST"}
            reply = server.call("/v1/completions", None, headers, "OPTIONS")
            return reply.getheader("access-control-allow-origin")

        assert allowed(server, "http://app.test") == "http://app.test"
        assert allowed(server, "http://other.test") is allowed(babbler, "http://app.test") is None

    def test_a_template_from_a_file(self, server):
        ids = self.post(server, "/tokenize", messages=[{"role": "user", "content": "Hi"}])["tokens"]
        assert self.post(server, "/detokenize", tokens=ids) == {"prompt": "Q: Hi"}

    def test_the_checkpoint_gives_the_sampling_defaults(self, server):
        def distinct(**more):
            reply = self.post(server, "/v1/completions", prompt="a", n=4, max_tokens=9, **more)
            return len({choice["text"] for choice in reply["choices"]})

        assert (distinct(), distinct(top_k=0, seed=0)) == (1, 4)

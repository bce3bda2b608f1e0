"""Runs the `whimbrel` command as a user would, and talks to the server that it starts."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "whimbrel"]
PATIENCE = 60  # seconds: only a hang takes this long
_READY = re.compile(r'ready in .* at ([^\s"]+)["\n]')


def whimbrel(*words, **options):
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=5 * PATIENCE, **options)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def children(pid):
    """Return the child processes of all of its threads."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        until(lambda: _READY.search(self.log) or process.poll() is not None)
        assert process.poll() is None, self.log
        self.url = _READY.search(self.log)[1]
        self.engine_pid = next(iter(children(process.pid)), None)  # of a server of one model

    @property
    def log(self):
        return self._log_path.read_text()

    @cached_property
    def openai(self):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"{self.url}/v1"
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)

    @cached_property
    def anthropic(self):
        import anthropic

        direct = anthropic.DefaultHttpxClient(trust_env=False)
        options = {"api_key": "none", "max_retries": 0, "timeout": PATIENCE}
        return anthropic.Anthropic(base_url=self.url, http_client=direct, **options)

    @cached_property
    def ollama(self):
        return self.ollama_with()

    def ollama_with(self, **options):
        import ollama

        direct = {"trust_env": False, "follow_redirects": False}
        return ollama.Client(self.url, timeout=PATIENCE, **direct, **options)

    def send(self, path, body=None, headers=None, method=None):
        """Send a request, and return the connection. Bytes or their iterator go as they are."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None, method=None):
        """Send a request, and return the reply with its `data` read."""
        with closing(self.send(path, body, headers, method)) as connection:
            reply = connection.getresponse()
            reply.data = reply.read()
        return reply

    def post(self, path, **body):
        reply = self.call(path, body)
        assert reply.status == 200, reply.data
        return json.loads(reply.data)

    def metric(self, name, **labels):
        """Return a metric's value, summed over the samples that have these labels."""
        families = text_string_to_metric_families(self.call("/metrics").data.decode())
        samples = [sample for family in families for sample in family.samples]
        samples = [sample for sample in samples if sample.labels.items() >= labels.items()]
        return sum(sample.value for sample in samples if sample.name == f"whimbrel_{name}")

    def wait_until_idle(self):
        gauges = ("requests_running", "requests_waiting", "kv_pages_in_use")
        until(lambda: not any(map(self.metric, gauges)))


def serving(model, *flags, **environment):
    """A server on a free port, whose model is named `m`."""
    return _serving([model, "--served-model-name=m", *flags], environment)


def serving_several(models, *flags):
    """A server on a free port, for models by their names."""
    return _serving([*models.values(), "--threads=1", *flags, "--served-model-name", *models], {})


@contextmanager
def _serving(words, environment):
    command = [*COMMAND, "serve", "--port=0", *map(str, words)]
    with tempfile.NamedTemporaryFile() as log:
        options = {"stderr": log, "env": os.environ | environment, "start_new_session": True}
        with subprocess.Popen(command, **options) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.kill()

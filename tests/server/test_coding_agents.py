"""The real Codex and Claude Code, each making a tool call against a model with a script.

Each gets a new home folder and a clean environment, with telemetry, updates and look-ups off.
"""

import base64
import json
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import toy
from tests.support.serving import PATIENCE, serving

pytestmark = pytest.mark.slow

NOTE = "The kettle is blue."
DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
CALLS = {
    "@cat": ("exec_command", {"cmd": "cat note.txt"}),
    "@read": ("Read", {"file_path": "note.txt"}),
    "@look": ("Read", {"file_path": "dot.png"}),
}
ANSWERS = {NOTE: "It is blue.", "An image was left out": "I cannot see it."}
# Messages are cut short, to save time. Known words add their cue, in capitals; the last cue wins.
TEMPLATE = (
    toy.TEMPLATE.replace("message.content", "message.content[:200]")
    + "{% set said = messages | map(attribute='content') | join %}"
    + "{% if '@flood' in said %}{{ 'x' * 9000 }}{% endif %}"
    + "".join(f"{{% if {it!r} in said %}}{it.upper()}{{% endif %}}" for it in (*CALLS, *ANSWERS))
)
CODEX_SETTINGS = """
model = "m"
model_provider = "whimbrel"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
[otel]
exporter = "none"
trace_exporter = "none"
metrics_exporter = "none"
[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
[model_providers.whimbrel]
name = "whimbrel"
base_url = "{url}/v1"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"""
CLAUDE_SWITCHES = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_TELEMETRY",
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its context of 8,192 tokens is far below the `max_tokens` that Claude Code asks for."""
    scripts = [[words.upper(), answer] for words, answer in ANSWERS.items()]
    for cue, (name, arguments) in CALLS.items():
        call = json.dumps({"name": name, "arguments": arguments})
        scripts.append([cue.upper(), f"<tool_call>{call}</tool_call>"])
    folder = toy.actor(tmp_path_factory.mktemp("agent"), scripts, template=TEMPLATE, context=8192)
    with serving(folder, "--threads=1") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def run(tmp_path):
    """Run a program from a package, and return the events that it prints."""
    (work := tmp_path / "work").mkdir()
    (work / "note.txt").write_text(NOTE)
    (work / "dot.png").write_bytes(base64.b64decode(DOT))

    def run(package, program, *arguments, **variables):
        command = [Path(find_spec(package).origin).parent / program, *arguments]
        variables |= {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
        options = {"capture_output": True, "text": True, "timeout": PATIENCE}
        done = subprocess.run(command, env=variables, cwd=work, input="", **options)
        events = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        assert events, done.stderr
        return events

    return run


@pytest.fixture
def codex(server, run, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_SETTINGS.format(url=server.url))
    flags = ("--json", "--strict-config", "--skip-git-repo-check")
    return lambda prompt: run("codex_cli_bin", "bin/codex", "exec", *flags, prompt)


@pytest.fixture
def claude_code(server, run):
    variables = dict.fromkeys(CLAUDE_SWITCHES, "1") | {"CLAUDE_CODE_MAX_RETRIES": "0"}
    variables |= {f"ANTHROPIC_DEFAULT_{size}_MODEL": "m" for size in ("HAIKU", "SONNET", "OPUS")}
    variables |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "none"}
    flags = ("--model=m", "--output-format=json", "--max-turns=3", "-p")
    return lambda prompt: run("claude_agent_sdk", "_bundled/claude", *flags, prompt, **variables)[
        -1
    ]


def test_codex_runs_a_command(codex):
    events = codex("@cat")
    assert events[-1]["type"] == "turn.completed", events
    assert events[-2]["item"]["text"] == "It is blue."


def test_codex_knows_when_its_prompt_is_too_long(codex):
    assert "ran out of room" in codex("@flood")[-1]["error"]["message"]


@pytest.mark.parametrize(
    ("cue", "answer"), [*zip(("@read", "@look"), ANSWERS.values(), strict=True)]
)
def test_claude_code_reads_a_file(claude_code, cue, answer):
    result = claude_code(cue)
    assert (result["result"], result["is_error"]) == (answer, False)


def test_claude_code_knows_when_its_prompt_is_too_long(claude_code):
    assert claude_code("@flood")["result"].startswith("Prompt is too long")

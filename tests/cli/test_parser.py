"""How command lines are read, and how the process ends."""

import os
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from tests.support.serving import COMMAND, whimbrel
from whimbrel.cli import options, parse
from whimbrel.core.settings import EngineSettings


def parsed(line):
    return parse(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("generate --seed 1 m --raw p --top-p=0.5", {"model": "m", "prompt": "p", "top_p": 0.5}),
        ("generate m p --seed -7 --temperature -1e-3", {"seed": -7, "temperature": -0.001}),
        ("generate m p --system --raw", {"system": "--raw", "raw": False}),
        ("generate m p --system=a=b --max-tokens 16.0", {"system": "a=b", "max_tokens": 16}),
        ("generate m '' --system ''", {"prompt": "", "system": ""}),
        ("generate m -", {"prompt": "-"}),
        ("generate m --raw -- --help", {"prompt": "--help", "raw": True}),
        ("generate --system -- m -- --", {"prompt": "--", "system": "--"}),
        ("-- generate -- -m @p", {"model": "-m", "prompt": "@p"}),
        ("chat m --prefix-cache --no-prefix-cache --", {"prefix_cache": False}),
        ("chat m --cpu-experts --no-cpu-experts --tp 2 --tp 4", {"cpu_experts": False, "tp": 4}),
        ("batch -iin m -o -out", {"input_file": Path("in"), "output_file": Path("-out")}),
        ("bench --json m", {"model": "m", "json": True}),
        ("bench --url u", {"model": None, "url": "u"}),
        ("serve m --api-key -Xy", {"api_key": "-Xy", "host": "127.0.0.1", "port": 8000}),
        ("serve --allowed-origins a --allowed-origins b m", {"allowed_origins": ["a", "b"]}),
    ],
)
def test_command_lines(line, wanted):
    args = parsed(line)
    assert {name: getattr(args, name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("m", "m"),
        ("m --served-model-name ''", "m"),
        ("--served-model-name a m", "a"),
        ("m --served-model-name a --served-model-name b", "b"),
        ("m --served-model-name a b a --port 1", "a b"),
        ("--served-model-name a b m --port 1", "a b"),
        ("--served-model-name=a b --port 1 m", "a b"),
        ("--served-model-name a b -- m", "a b"),
    ],
)
def test_served_names_leave_the_model_alone(line, names):
    args = parsed(f"serve {line}")
    assert (args.model, options.served_names(args)) == ("m", names.split())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nonsense", "nonsense"),
        ("--nonsense", "--nonsense"),
        ("generate", "MODEL"),
        ("generate m p q", "q"),
        ("generate m '- a list'", "put -- before"),
        ("generate m p --temperatur 0", "the closest is --temperature"),
        ("generate m p --seed", "--seed"),
        ("generate m p --seed 1.5", "1.5"),
        ("generate m p --raw=1", "--raw"),
        ("generate m p --dtype=int3", "bfloat16"),
        ("serve m --port 65536", "from 0 to 65535"),
        ("serve m --port x", "invalid int"),
        ("batch m -i in", "--output-file"),
        ("check m --tolerance -1", "at least 0"),
        ("transcribe m absent.wav", "absent.wav"),
        ("transcribe m .", "directory"),
        ("quantize m out --tp 2", "--tp"),
    ],
)
def test_a_wrong_command_line_gives_one_line_and_status_2(line, cause, capsys):
    with pytest.raises(SystemExit) as end:
        parsed(line)
    out, err = capsys.readouterr()
    assert (end.value.code, out, err.count("\n")) == (2, "", 1) and cause in err


def test_engine_flags_are_the_settings(capsys):
    assert options.engine_settings(parsed("chat m")) == EngineSettings()
    with pytest.raises(SystemExit):
        parsed("serve --help")
    shown = capsys.readouterr().out
    assert all("--" + field.name.replace("_", "-") in shown for field in fields(EngineSettings))


def test_no_command_shows_the_help():
    result = whimbrel()
    assert result.returncode == 2 and "transcribe" in result.stderr


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "whimbrel", "serve", "-h"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "msgspec", "rich", "starlette", "tokenizers", "asyncio"}


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*COMMAND, "info"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")

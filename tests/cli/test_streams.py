"""Standard streams that are closed or full."""

import shlex
import subprocess
import sys

import pytest

from tests.support import toy


def shell(words):
    command = f"{shlex.quote(sys.executable)} -m whimbrel {words}"
    return subprocess.run(command, shell=True, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("where", "reason"), [(">&-", "Bad file"), (">/dev/full", "No space")])
def test_results_that_cannot_be_written_get_one_line(where, reason):
    result = shell(f"--help {where}")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"cannot write to standard output: {reason}" in line


@pytest.mark.parametrize("where", ["<&- 2>&-", "2>/dev/full"])
def test_an_answer_needs_only_standard_output(tmp_path, where):
    folder = toy.actor(tmp_path, [["assistant:", "Curlew"]])
    result = shell(f"generate {folder} Hi --device cpu --threads 1 --temperature 0 {where}")
    assert (result.returncode, result.stdout) == (0, "Curlew\n")

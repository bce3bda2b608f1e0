"""Ctrl-C while `generate` or `chat` prints an answer."""

import signal
import subprocess

import pytest

from tests.support import toy
from tests.support.serving import COMMAND, PATIENCE

LOOP = b" and on"


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    """A model that never ends its answer to `loop`, and otherwise counts the messages."""
    scripts = [["loop#1", " and on", " and on"], ["#1", "One."], ["#2", "Two."], ["#3", "Three."]]
    template = "{{ messages[-1].content }}#{{ messages | length }}"
    return toy.actor(tmp_path_factory.mktemp("actor"), scripts, template=template, context=2**17)


def interrupt(*words, typed=b""):
    """Runs a command, and sends Ctrl-C once the endless answer has begun."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*COMMAND, *map(str, words), "--threads=1"]
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        try:
            process.stdin.write(typed)
            assert process.stdout.read(len(LOOP)) == LOOP
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert b"Traceback" not in stderr and b"length limit" not in stderr
    return process.returncode, stdout.replace(LOOP, b"").strip()


def test_generate_ends_with_the_status_of_an_interrupt(actor):
    assert interrupt("generate", actor, "loop") == (130, b"")


def test_chat_goes_on_without_the_interrupted_turn(actor):
    assert interrupt("chat", actor, typed=b"loop\nHi\n") == (0, b"One.")

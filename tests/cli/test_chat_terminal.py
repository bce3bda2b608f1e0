"""`whimbrel chat` in a pseudo-terminal."""

import os
import pty
import select
import subprocess

import pytest

from tests.support import toy
from tests.support.serving import COMMAND, PATIENCE

PASTE_START, PASTE_END, UP, LEFT = "\x1b[200~", "\x1b[201~", "\x1b[A", "\x1b[D"
CTRL_C, CTRL_D, ALT_ENTER = "\x03", "\x04", "\x1b\r"
EDITOR_OPENS = b"\x1b[?2004h"  # it asks the terminal to mark pastes


class Terminal:
    """The user's end of a terminal in which `process` runs."""

    def __init__(self, descriptor, process):
        self.descriptor, self.process = descriptor, process

    def type(self, keys):
        """Press keys, and return what is shown until the next prompt."""
        os.write(self.descriptor, keys.encode())
        shown = b""
        while not shown.endswith(EDITOR_OPENS):
            assert select.select([self.descriptor], [], [], PATIENCE)[0], shown
            shown += os.read(self.descriptor, 1)
        return shown.decode()

    def ask(self, keys):
        assert "answer:" in self.type(keys)
        return self.process.stdout.readline().strip()


@pytest.fixture
def terminal(tmp_path):
    """A chat with a model that says whether the last message is the two lines `a` and `b`."""
    template = "{% set m = messages[-1].content %}{{ m + ('@same' if m == 'a\\nb' else '@else') }}"
    toy.actor(tmp_path, [["@same", "Same."], ["@else", "Other."]], template=template)
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    streams = {"stdin": theirs, "stderr": theirs, "stdout": subprocess.PIPE}
    command = [*COMMAND, "chat", tmp_path, "--threads=1"]
    with subprocess.Popen(command, env=environment, text=True, **streams) as process:
        os.close(theirs)
        yield Terminal(ours, process)
        process.kill()
    os.close(ours)


def test_pasting_editing_history_and_keys(terminal):
    assert "sampling: temperature 0.2" in terminal.type("")
    assert terminal.ask("a\r") == "Other."
    assert terminal.ask(f"{PASTE_START}a\r\nb\n{PASTE_END}\r") == "Same."
    assert terminal.ask("a\rb\r") == "Same."  # a paste that is not marked
    assert terminal.ask(f"ab{LEFT}{ALT_ENTER}\r") == "Same."
    assert "/exit leaves" in terminal.type(f"dropped{CTRL_C}")
    assert terminal.ask(f"{UP}\r") == "Same."
    assert "/clear" in terminal.type("/help\r")
    os.write(terminal.descriptor, CTRL_D.encode())
    assert (terminal.process.wait(PATIENCE), terminal.process.stdout.read()) == (0, "")

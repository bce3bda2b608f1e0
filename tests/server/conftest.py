import pytest

from tests.support import toy
from tests.support.serving import serving


@pytest.fixture(scope="session")
def smol():
    """A server with a real model."""
    with serving(toy.SMOLLM, "--max-model-len=1024", "--quantization=int8") as server:
        yield server


@pytest.fixture(scope="session")
def babbler_folder(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="session")
def babbler(babbler_folder):
    with serving(babbler_folder, "--max-total-tokens=4096", "--threads=1") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def actor(tmp_path_factory):
    """A server whose model gives the scripted reply that the user's last message selects."""
    template = toy.TEMPLATE + "{# <think> #}{{ messages[-1].content }}"
    scripts = [
        ["@think", "<think>", "Two and", " two.", "</think>", "\n\nIt is", " four."],
        ["@call", "Let me", " look.", "<tool_call>", '{"name": "weather", "argu', 'ments": {"city'],
        [
            'ments": {"city',
            '": "Zürich"}}</tool',
            '_call>\n<tool_call>{"name": "bell"}</tool_call>',
        ],
        ["@result", "Sunny", " today."],
        ["@spawn", '<tool_call>{"name": "team__spawn", "arguments": {}}</tool_call>'],
        ["@patch", '<tool_call>{"name": "patch", "arguments": {"input": "-a\\n+b"}}</tool_call>'],
        ["@html", '<img src=x onerror="window.ran=1">', "<script>window.ran=1</script><b>&amp;"],
        ["@loop", " and on", " and on"],
    ]
    special = ["<think>", "</think>", "<tool_call>"]
    folder = tmp_path_factory.mktemp("actor")
    toy.actor(folder, scripts, special=special, template=template, context=2**17)
    with serving(folder, "--threads=1") as server:
        yield server
        assert "Traceback" not in server.log

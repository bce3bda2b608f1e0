"""`LLM`'s engine thread inside whole programs: their exits, forks and signals."""

import subprocess
import sys

import pytest

from tests.support import toy
from tests.support.serving import PATIENCE

OPENING = """
import multiprocessing, os, signal, sys, threading, time
from whimbrel import LLM, SamplingParams

SHORT = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
LONG = SamplingParams(n=64, max_tokens=4000, ignore_eos=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
llm = LLM(sys.argv[1], device="cpu", threads=2)

def text(prompt="Hello"):
    return llm.generate(prompt, SHORT)[0].outputs[0].text

def keep_busy():
    def work():
        try:
            llm.generate("Go", LONG)
        except Exception:
            pass
    threading.Thread(target=work, daemon=True).start()
    while not llm._engine.busy:
        time.sleep(0.01)

def interrupt_unnoticed():
    time.sleep(0.2)  # the main thread waits by now, and this signal does not wake it
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)

wanted = text()
"""

PROGRAMS = {
    "exits without closing it": "",
    "exits with a stream half read": """
stream = llm.stream("Go", SamplingParams(max_tokens=4000, ignore_eos=True))
next(stream)
""",
    "exits while a daemon thread generates": "keep_busy()",
    "generates after its main thread has ended": """
def late():
    threading.main_thread().join()
    tool = {"type": "function", "function": {"name": "bell", "strict": True}}
    llm.chat([{"role": "user", "content": "Hi"}], SHORT, tools=[tool])
    assert text() == wanted
threading.Thread(target=late).start()
""",
    "forks a pool while a thread generates": """
keep_busy()
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(text, ["Hello"] * 4) == [wanted] * 4
assert llm._engine.busy
""",
    "uses grammars in a forked pool, and leaves no process": """
from whimbrel import StructuredOutputsParams
def chosen(word):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=[word]))
    return llm.generate("Hello", params)[0].outputs[0].text
assert chosen("ab") == "ab"
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(chosen, ["cd", "ef"]) == ["cd", "ef"]
assert chosen("gh") == "gh"
llm.close()
try:
    sys.exit(f"a child is left: {os.waitpid(-1, os.WNOHANG)}")
except ChildProcessError:
    pass
""",
    "closes it in a forked child": """
for uses_it in False, True:
    if not os.fork():
        assert not uses_it or text() == wanted
        llm.close()
        sys.exit()
    assert os.wait()[1] == 0
assert text() == wanted
""",
    "drops a pool in a forked child that has had threads of its own": """
from whimbrel.backends.cpu import CpuBackend
cpu = CpuBackend("bfloat16", 3)
if not os.fork():
    # These take over the stacks of the parent's threads, and free them.
    own = [threading.Thread(target=time.sleep, args=[0.05]) for _ in range(32)]
    for act in threading.Thread.start, threading.Thread.join:
        for thread in own:
            act(thread)
    time.sleep(0.1)
    cpu.close()
    os._exit(0)
assert os.wait()[1] == 0
""",
    "times out by a signal": """
def time_out(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, time_out)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    llm.generate("Go", LONG)
    sys.exit("it ran to its end")
except TimeoutError:
    assert not llm._engine.busy and text() == wanted
""",
    "closes it from a signal handler while it reads a stream": """
from whimbrel.core.errors import EngineStopped
from whimbrel.frontend.job import Job
def interrupted_read(job):
    time.sleep(0.2)  # the engine ends a step, and waits for this read
    signal.raise_signal(signal.SIGTERM)
    return []
Job.read = interrupted_read
signal.signal(signal.SIGTERM, lambda *_: llm.close())
try:
    list(llm.stream("Go", SamplingParams(max_tokens=4000, ignore_eos=True)))
    sys.exit("it ran to its end")
except EngineStopped:
    assert threading.active_count() == 1
""",
    "generates and forks from a signal handler while it reads a stream": """
from whimbrel.frontend.job import Job
read, seen = Job.read, []
def interrupted_read(job):
    Job.read = read
    time.sleep(0.05)  # the engine has a token for this job meanwhile
    signal.raise_signal(signal.SIGTERM)
    return read(job)
def handler(*_):
    seen.append(text())
    if not os.fork():
        os._exit(text() != wanted)
    seen.append(os.wait()[1])
signal.signal(signal.SIGTERM, handler)
Job.read = interrupted_read
assert "".join(llm.stream("Hello", SHORT)) == wanted and seen == [wanted, 0]
""",
    "gets one SIGINT in an asyncio handler": """
import asyncio
async def main():
    calls = []
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, calls.append, 1)
    keep_busy()
    threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()
    while not calls:
        text()
        await asyncio.sleep(0)
    text()
    await asyncio.sleep(0.05)
    assert calls == [1]
asyncio.run(main())
""",
    "closes it with a stream half read": """
import weakref
stream = llm.stream("Go", SamplingParams(max_tokens=4000, ignore_eos=True))
next(stream)
model = weakref.ref(llm._engine._runner.model)
llm.close()
assert model() is None
""",
    "uses grammars on both sides of a fork": """
from whimbrel import StructuredOutputsParams
def choose(word):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=[word]))
    return llm.generate("Go", params)[0].outputs[0].text
assert choose("knot") == "knot"
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(choose, ["ruff"]) == ["ruff"] and choose("stint") == "stint"
    llm.close()
""",
    "is interrupted while a model loads": """
def load_for_ever(*_):
    interrupt_unnoticed()
    while True:
        time.sleep(0.01)
sys.modules["whimbrel.engine.engine"].load = load_for_ever
try:
    LLM(sys.argv[1], device="cpu")
except KeyboardInterrupt:
    assert threading.active_count() == 2 and text() == wanted
""",
    "is interrupted while it waits for a busy engine": """
def hold():
    interrupt_unnoticed()
    released.wait()
for call in text, llm.sleep, llm.close:
    released = threading.Event()
    llm._frontend.client._inbox.put(hold)
    try:
        call()
        sys.exit("it ran to its end")
    except KeyboardInterrupt:
        released.set()
""",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_that(folder, name):
    command = [sys.executable, "-Wignore", "-c", OPENING + PROGRAMS[name], folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    errors = [line for line in result.stderr.splitlines() if line and "answers" not in line]  # bars
    assert (result.returncode, errors) == (0, [])

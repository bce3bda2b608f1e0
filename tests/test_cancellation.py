"""Ctrl-C and abandoned streams: the request leaves `LLM`'s engine, and its pages are freed."""

import os
import signal
import time

import pytest

from tests.support import toy
from tests.support.serving import until
from whimbrel import LLM, SamplingParams

SHORT = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
LONG = SamplingParams(temperature=0, max_tokens=4000, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(params=[0, 1], ids=["step by step", "planned ahead as on a GPU"])
def llm(request, folder, monkeypatch):
    with LLM(folder, device="cpu", threads=1, max_num_seqs=2) as llm:
        monkeypatch.setattr(llm._engine.ops, "steps_ahead", request.param)
        yield llm


@pytest.fixture
def steps(llm, monkeypatch):
    """A list with an entry for each engine step. A step fails long before `LONG` is done."""
    taken, step = [], llm._engine.step

    def counted():
        assert len(taken) < 500, "a cancelled request is still running"
        time.sleep(0.005)  # the engine does not wait for a stream's reader
        taken.append(step())
        return taken[-1]

    monkeypatch.setattr(llm._engine, "step", counted)
    return taken


def text(llm):
    return llm.generate("Hello", SHORT)[0].outputs[0].text


def assert_idle(llm):
    stats = llm._engine.load()
    assert (stats.running, stats.waiting) == (0, 0)
    until(lambda: not llm._engine.busy)  # a step that was launched ahead still has to retire
    assert llm._engine.load().pages_in_use == 0


@pytest.mark.parametrize(
    "call",
    [lambda llm: llm.generate(["a", "b", "c"], LONG), lambda llm: list(llm.stream("a", LONG))],
    ids=["generate", "stream"],
)
def test_ctrl_c_in_the_middle_of_a_step(llm, steps, monkeypatch, call):
    wanted, handler = text(llm), signal.getsignal(signal.SIGINT)
    assert_idle(llm)
    scheduler = llm._engine._scheduler
    retire = scheduler.retire
    steps.clear()

    def interrupted(*arguments):
        # The worst moment: the step has run, and the scheduler does not know it yet.
        if len(steps) == 5:
            os.kill(os.getpid(), signal.SIGINT)
            until(lambda: not llm._client.open_requests)
        return retire(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scheduler, "retire", interrupted)
        call(llm)

    assert_idle(llm)
    assert len(steps) == 6 + llm._engine.ops.steps_ahead
    assert signal.getsignal(signal.SIGINT) is handler
    assert text(llm) == wanted


@pytest.mark.usefixtures("steps")
@pytest.mark.parametrize("method", ["generate", "stream"])
def test_ctrl_c_just_after_a_request_is_submitted(llm, monkeypatch, method):
    submit = llm._frontend.submit

    def interrupted(job):
        submit(job)
        raise KeyboardInterrupt

    monkeypatch.setattr(llm._frontend, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(getattr(llm, method)("a", LONG))
    assert_idle(llm)


@pytest.mark.usefixtures("steps")
def test_a_closed_stream_frees_its_index_and_pages(llm):
    for _ in range(3):  # more than may run at once
        stream = llm.stream("Go", LONG)
        next(stream)
        assert llm._engine.load().pages_in_use > 0
        stream.close()
        assert_idle(llm)


@pytest.mark.usefixtures("steps")
def test_breaking_out_of_a_stream_is_enough(llm):
    for _ in llm.stream("Go", LONG):
        assert llm._engine.load().running == 1
        break
    assert_idle(llm)


@pytest.mark.usefixtures("steps")
def test_closing_one_stream_leaves_another_alone(llm):
    params = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    wanted = llm.generate("Hello", params)[0].outputs[0].text
    left, kept = llm.stream("Go", LONG), llm.stream("Hello", params)
    next(left)
    first = next(kept)
    with llm._client.paused() as engine:
        assert engine.load().running == 2
        left.close()

    assert llm._engine.load().running == 1
    assert first + "".join(kept) == wanted
    assert_idle(llm)

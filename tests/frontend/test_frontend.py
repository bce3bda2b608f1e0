"""Jobs and handles over an engine thread, and requests that fail alone."""

import asyncio
import threading
from contextlib import closing
from unittest.mock import Mock

import pytest

from tests.support import toy
from whimbrel.core.errors import EngineStopped, GenerationError, RequestError
from whimbrel.core.settings import EngineSettings
from whimbrel.frontend.frontend import Frontend
from whimbrel.frontend.generation import Generation
from whimbrel.frontend.thread_client import ThreadClient
from whimbrel.text.grammar import text_grammar


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture
def frontend(folder):
    settings = EngineSettings(device="cpu", threads=1, max_num_seqs=2)
    with closing(Frontend(ThreadClient(str(folder), settings))) as frontend:
        yield frontend


def prepare(frontend, regex=None, **sampling):
    sampling = {"max_tokens": 12, "temperature": 0, "ignore_eos": not regex} | sampling
    grammar = regex and text_grammar("regex", regex, "pattern")
    return frontend.prepare(Generation(prompts=["Hello"], sampling=sampling, grammar=grammar))


def submit(frontend, regex=None, **sampling):
    return frontend.submit(prepare(frontend, regex, **sampling))


def text(handle):
    return "".join(delta.text for deltas in handle for delta in deltas)


def assert_idle(frontend):
    with frontend.client.paused() as engine:
        assert not (engine.busy or engine._constraints or frontend.client.open_requests)
        assert engine.load().pages_in_use == 0


def test_every_way_to_read_a_handle_gives_the_same_text(frontend):
    async def streamed():
        return "".join([delta.text async for deltas in submit(frontend) for delta in deltas])

    waited, awaited = submit(frontend), submit(frontend)
    asyncio.run(awaited.finished())
    waited.wait()
    wanted = text(submit(frontend))
    assert wanted and wanted == asyncio.run(streamed()) == text(waited) == text(awaited)


def test_a_reader_that_only_waits_is_woken_once(frontend):
    with frontend.client.paused():
        handle = submit(frontend, n=2)
        handle.wake = Mock(wraps=handle.wake)
    handle.wait()
    assert_idle(frontend)
    assert handle.wake.call_count == 1


def test_cancelling_ends_a_reader_quietly(frontend):
    with frontend.client.paused():
        handle = submit(frontend)
        threading.Timer(0.01, handle.cancel).start()
        assert text(handle) == ""
    assert_idle(frontend)


def test_a_stop_string_ends_a_request_that_nobody_reads(frontend):
    stop = next(char for char in text(submit(frontend)) if char.isascii())
    before = frontend.client.generated_tokens
    handle = submit(frontend, stop=stop, max_tokens=4000)
    handle.wait()
    assert_idle(frontend)
    assert frontend.client.generated_tokens - before <= 12


def test_a_refusal_takes_back_its_own_job_and_no_other(frontend):
    wanted, refused = text(submit(frontend)), prepare(frontend, n=3, max_tokens=4000)
    refused.choices[1].state.request.params.top_p = 7
    with frontend.client.paused():
        other, handle = submit(frontend), frontend.submit(refused)
    with pytest.raises(RequestError, match="top_p") as refusal:
        handle.wait()
    assert refusal.value.field == "top_p" and text(other) == wanted
    assert_idle(frontend)


def test_a_step_that_raises_fails_its_own_requests(frontend, caplog):
    wanted = text(submit(frontend))
    with frontend.client.paused() as engine:
        launch = engine._runner.launch

        def fail_once(*_):
            engine._runner.launch = launch
            raise MemoryError("no room")

        engine._runner.launch = fail_once
        failing = submit(frontend)
    with pytest.raises(GenerationError, match="MemoryError: no room"):
        failing.wait()
    with frontend.client.paused():
        engine._runner.launch = fail_once  # among several, none is to blame for one failure
        waiting, _ = submit(frontend), submit(frontend)
    assert text(waiting) == wanted and "fail_once" in caplog.text
    assert_idle(frontend)


def test_a_fault_in_one_text_fails_that_job(frontend):
    job = prepare(frontend, max_tokens=4000)
    job.choices[0].state.feed = Mock(side_effect=KeyError("piece"))
    with pytest.raises(KeyError):
        frontend.submit(job).wait()
    assert text(submit(frontend))
    assert_idle(frontend)


def test_a_lost_device_fails_every_request(frontend):
    with frontend.client.paused() as engine:
        engine.ops.read = Mock(side_effect=RuntimeError("an illegal memory access"))
        running, waiting = submit(frontend, n=2), submit(frontend)
    for attempt in running.wait, waiting.wait, lambda: submit(frontend):
        with pytest.raises(EngineStopped, match="illegal memory access"):
            attempt()


def test_a_grammar_fails_alone_whether_it_cannot_compile_or_cannot_end(frontend):
    (stop,) = frontend.processor.tokenizer.encode("b", special=False)
    broken, stuck = submit(frontend, "(a"), submit(frontend, "ab", stop_token_ids=[stop])
    assert text(submit(frontend, "ab")) == "ab"
    for handle, field in (broken, "pattern"), (stuck, "stop_token_ids"):
        with pytest.raises(RequestError) as failure:
            handle.wait()
        assert failure.value.field == field
    assert_idle(frontend)


def test_a_large_job_enters_the_engine_between_steps(frontend, monkeypatch):
    monkeypatch.setattr("whimbrel.executor.loop._ADD_SECONDS", 0)
    with frontend.client.paused() as engine:
        engine.add = Mock(wraps=engine.add)
        large, small = submit(frontend, n=128, max_tokens=4000), submit(frontend, max_tokens=1)
    small.wait()
    assert engine.add.call_args_list[1].args[0] is small.job.choices[0].state.request
    large.cancel()
    assert_idle(frontend)


def test_the_loop_limits_prefill_by_time(frontend, monkeypatch):
    monkeypatch.setattr("whimbrel.executor.pacing._STEP_SECONDS", 1e-9)
    with submit(frontend, max_tokens=4000) as stream:
        next(deltas for deltas in stream if deltas)
        with frontend.client.paused() as engine:
            launch = engine._runner.launch = Mock(wraps=engine._runner.launch)
            generation = Generation(prompts=[[9] * 99], sampling={"max_tokens": 1})
            long = frontend.submit(frontend.prepare(generation))
        long.wait()
    assert max(call.args[0].prefill_tokens for call in launch.call_args_list) == 16

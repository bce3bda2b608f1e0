"""The arithmetic of `whimbrel bench`, on clocks that the tests move."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from tests.support import toy
from whimbrel import LLM
from whimbrel.bench.load import Spread, run_load
from whimbrel.bench.model import Timer

TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'
END = b'data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 4}}\n\n'


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def test_the_rates_of_a_model_whose_steps_take_a_second(tmp_path, clock, monkeypatch):
    with LLM(toy.babbler(tmp_path), device="cpu", threads=1, max_num_batched_tokens=64) as llm:
        step = llm._engine.step

        def slow_step():
            clock.now += 1
            return step()

        monkeypatch.setattr(llm._engine, "step", slow_step)
        timer = Timer(llm)
        assert timer.prefill(128) == timer.prefill(32, streams=4) == 64
        assert timer.decode(streams=1, prompt=8, steps=10) == 1
        assert timer.decode(streams=4, prompt=8, steps=10) == 4


def test_the_report_on_a_server(clock):
    async def send(path, body):
        """Waits for as many seconds as the prompt says, and then gives four tokens."""
        pieces = []
        for delay, data in (body["prompt"], TOKEN), (0.25, TOKEN), (0.25, TOKEN), (0.5, TOKEN):
            clock.now += delay
            pieces.append((clock.now, data))
        clock.now += 1
        return [*pieces, (clock.now, END + b"data: [DONE]\n\n")]

    load = run_load(SimpleNamespace(send=send), "m", [1, 7, 2], max_tokens=4, concurrency=1)
    report = asyncio.run(load)

    assert (report.requests, report.prompt_tokens, report.output_tokens) == (3, 21, 12)
    assert (report.seconds, report.output_tokens_per_second) == (16, 12 / 16)
    assert report.time_to_first_token_ms == Spread(median=2000, p99=7000, worst=7000)
    assert report.gap_between_tokens_ms == Spread(median=250, p99=500, worst=500)

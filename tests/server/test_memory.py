"""Requests are priced before they run, and all together stay within `--request-memory`."""

import asyncio
import json
from contextlib import ExitStack, closing

import pytest

from tests.support.serving import serving, until
from whimbrel.core.errors import Overloaded, RequestError
from whimbrel.core.memory import MIB, MemoryBudget, reserve, reserved
from whimbrel.server.admission import MemoryQueue
from whimbrel.text import sandbox
from whimbrel.text.template import Template

SHORT = {"prompt": "Hello", "max_tokens": 1}


@pytest.fixture(scope="module")
def frugal(babbler_folder):
    with serving(babbler_folder, "--threads=1", "--request-memory=64") as server:
        yield server
        until(lambda: not server.metric("request_memory_bytes"))
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": [[1] * 4000] * 2, "n": 128}, "its prompts"),
        ({"prompt": [1] * 1000, "n": 8, "echo": True, "logprobs": 20}, "logprobs of its prompts"),
        ({"n": 128, "max_tokens": 4000, "ignore_eos": True}, "its answers"),
        ({"user": "x" * 5 * MIB}, "its parsed body"),
    ],
    ids=lambda it: f"{it!s:.12}",
)
def test_a_costly_request_is_refused_before_it_runs(frugal, fields, cause):
    generated = frugal.metric("generation_tokens_total")
    reply = frugal.call("/v1/completions", SHORT | fields)
    message = json.loads(reply.data)["error"]["message"]
    assert reply.status == 400 and cause in message and "32 MiB" in message
    assert frugal.metric("generation_tokens_total") == generated


def test_answers_that_outgrow_the_limit_fail_alone(frugal):
    never_ending = {"allowed_token_ids": [1, 2], "max_tokens": 4000}
    reply = frugal.call("/v1/completions", SHORT | never_ending | {"n": 12, "logprobs": 20})
    assert reply.status == 400 and b"its answers so far" in reply.data
    frugal.wait_until_idle()


def test_unfinished_uploads_leave_room_for_small_requests(frugal):
    with ExitStack() as stack:
        for count in range(1, 5):
            promise = {"content-length": str(6 * MIB)}
            stack.enter_context(closing(frugal.send("/tokenize", bytes(11 * MIB // 2), promise)))
            until(lambda: frugal.metric("request_memory_bytes") == count * 11 * MIB)  # noqa: B023
        reply = frugal.call("/v1/completions", SHORT | {"user": "x" * 2 * MIB})
        assert (reply.status, reply.getheader("retry-after")) == (429, "1")
        assert b"64 MiB" in reply.data
        assert frugal.post("/v1/completions", **SHORT)["choices"]
    until(lambda: not frugal.metric("request_memory_bytes"))
    assert frugal.post("/v1/completions", **SHORT, user="x" * 2 * MIB)["choices"]


def test_workspace_is_given_back_and_nothing_is_limited_outside_a_request():
    budget = MemoryBudget(64 * MIB)
    with budget.request():
        reserve(MIB, "this")
        with reserved(20 * MIB, "that"):
            assert budget.held == 21 * MIB
        assert budget.held == MIB
    reserve(2**40, "anything")
    assert budget.held == 0


def test_work_waits_for_memory_unless_the_waiters_hold_it():
    budget, peaks = MemoryBudget(64 * MIB), []
    queue = MemoryQueue(budget)

    async def attempt():
        reserve(20 * MIB, "this")
        peaks.append(budget.held // MIB)
        await asyncio.sleep(0)

    async def request(body):
        with budget.request():
            reserve(body * MIB, "its body")
            await asyncio.sleep(0)
            await queue.run(attempt)

    async def crowd(count, body):
        results = asyncio.gather(*(request(body) for _ in range(count)), return_exceptions=True)
        return [type(result) for result in await asyncio.wait_for(results, 60) if result]

    assert asyncio.run(crowd(3, body=0)) == [] and len(peaks) == 3 and max(peaks) == 40
    assert asyncio.run(crowd(3, body=10)) == [Overloaded] and len(peaks) == 5


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ text }}{% endfor %}",
        "{% macro f() %}{% for m in messages %}{{ text }}{% endfor %}{% endmacro %}{{ f()[0] }}",
        "{% set n = namespace(s='') %}{% for m in messages %}{% set n.s = n.s+text %}{% endfor %}",
        "{{ (text * messages|length)[0] }}",
    ],
    ids=["output", "macro", "sum", "product"],
)
def test_a_template_cannot_multiply_its_input_without_end(monkeypatch, source):
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 1000)
    Template(source).render({"messages": [{}] * 10, "text": "x" * 100})
    with pytest.raises(RequestError, match="more than 1000 characters"):
        Template(source).render({"messages": [{}] * 11, "text": "x" * 100})


def test_a_template_cannot_search_without_end(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0)
    source = "{% for a in messages %}{% for b in messages %}{{ b.role }}{% endfor %}{% endfor %}"
    with pytest.raises(RequestError, match="takes more than 0 s"):
        Template(source).render({"messages": [{"role": ""}] * 100})

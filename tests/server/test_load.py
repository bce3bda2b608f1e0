"""Many clients at once, clients that leave and clients that stall."""

import json
import random
import socket
from contextlib import ExitStack, closing

import pytest

from tests.support.serving import serving, until
from whimbrel import LLM, SamplingParams
from whimbrel.server.limits import MAX_OPEN_ANSWERS, MAX_PROMPTS

ENDLESS = {"prompt": "@loop", "temperature": 0}  # for the actor, whose context is very long


def all_at_once(server, bodies):
    with ExitStack() as stack:
        sent = [stack.enter_context(closing(server.send("/v1/completions", it))) for it in bodies]
        return [json.load(connection.getresponse()) for connection in sent]


@pytest.mark.parametrize(
    ("count", "length", "answer"),
    [(200, 20, 12), (48, 32, 240)],
    ids=["a burst", "three times the pool"],
)
def test_everyone_gets_the_answer_that_they_would_get_alone(
    babbler, babbler_folder, count, length, answer
):
    prompts = [random.Random(f"{count} {it}").choices(range(256), k=length) for it in range(count)]
    fields = {"max_tokens": answer, "seed": 3, "ignore_eos": True}
    counters = ("preemptions_total", "cached_tokens_total", "prompt_tokens_total")
    before = list(map(babbler.metric, counters))
    replies = all_at_once(babbler, [fields | {"prompt": prompt} for prompt in prompts])
    preempted, cached, prompted = (
        babbler.metric(it) - was for it, was in zip(counters, before, strict=True)
    )

    with LLM(babbler_folder, threads=1) as llm:
        alone = [llm.generate(prompt, SamplingParams(**fields))[0] for prompt in prompts]
    assert [it["choices"][0]["text"] for it in replies] == [it.outputs[0].text for it in alone]
    assert preempted or answer < 100
    # What a preempted request finds of its own pages is not a hit.
    assert not any(it["usage"]["prompt_tokens_details"]["cached_tokens"] for it in replies)
    assert (cached, prompted) == (0, count * length)
    babbler.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("more", [{}, {"n": 3}, {"n": 100}, {"guided_regex": "[ a-z]+!"}], ids=str)
def test_a_client_that_leaves_frees_its_work(actor, stream, more):
    aborted = actor.metric("requests_total")
    with closing(actor.send("/v1/completions", ENDLESS | more | {"stream": stream})):
        until(lambda: actor.metric("kv_pages_in_use"))
    actor.wait_until_idle()
    assert actor.metric("requests_total") - aborted == more.get("n", 1)
    assert "the client has left" in actor.log or stream


def test_a_client_that_leaves_in_prefill_or_in_the_queue(actor):
    generated = actor.metric("generation_tokens_total")
    body = {"prompt": [7] * 120_000, "max_tokens": 1}
    with closing(actor.send("/v1/completions", body)):
        until(lambda: actor.metric("requests_running"))
        with closing(actor.send("/v1/completions", body)):  # it waits for the first one's pages
            until(lambda: actor.metric("requests_waiting"))
        until(lambda: not actor.metric("requests_waiting"))
        assert actor.metric("requests_running") == 1
    actor.wait_until_idle()
    assert actor.metric("generation_tokens_total") == generated


def test_a_client_that_stops_reading_delays_nobody_and_loses_nothing(babbler):
    fields = {"n": 16, "max_tokens": 600, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    body = fields | {"messages": [{"role": "user", "content": "Go"}], "stream": True}
    generated = babbler.metric("generation_tokens_total")
    with closing(babbler.send("/v1/chat/completions", body)) as stalled:
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        until(lambda: babbler.metric("generation_tokens_total") == generated + 16 * 600)
        assert babbler.post("/v1/completions", prompt="Hello", max_tokens=2)["choices"]
        data = stalled.getresponse().read()
    assert len(data) > 2**23  # more than sockets hold
    assert data.count(b'"top_logprobs"') == 16 * 600


def test_a_large_echo_is_streamed_as_it_is_sent_whole(babbler):
    body = {"prompt": "a" * 600, "echo": True, "logprobs": 1, "max_tokens": 1, "seed": 1}
    event = babbler.call("/v1/completions", body | {"stream": True}).data.split(b"\n")[0]
    whole = babbler.post("/v1/completions", **body)
    assert json.loads(event.removeprefix(b"data: "))["choices"] == whole["choices"]


def test_a_long_prompt_does_not_freeze_a_stream(actor):
    """Counted in steps: the stream gains a token in each one that reads a part of the prompt."""
    with closing(actor.send("/v1/completions", ENDLESS | {"stream": True})):
        until(lambda: actor.metric("requests_running"))
        with closing(actor.send("/v1/completions", {"prompt": [8] * 120_000, "max_tokens": 1})):
            until(lambda: actor.metric("requests_running") == 2)
            generated = actor.metric("generation_tokens_total")
            until(lambda: actor.metric("generation_tokens_total") > generated + 3)
            assert actor.metric("requests_running") == 2
    actor.wait_until_idle()


def test_only_a_full_queue_gives_429(babbler_folder):
    body = {"prompt": ["a"] * MAX_PROMPTS, "ignore_eos": True, "max_tokens": 999}
    with serving(babbler_folder, "--max-num-seqs=1", "--threads=1") as server:
        with ExitStack() as stack:
            for _ in range(MAX_OPEN_ANSWERS // MAX_PROMPTS):
                stack.enter_context(closing(server.send("/v1/completions", body)))
            until(lambda: server.metric("requests_waiting") > MAX_OPEN_ANSWERS - MAX_PROMPTS)
            reply = server.call("/v1/completions", body)
            assert (reply.status, reply.getheader("retry-after")) == (429, "1")
        server.wait_until_idle()
        assert server.post("/v1/completions", prompt="a", max_tokens=1)["choices"]


def test_metrics_count_each_answer(babbler):
    histograms = ("time_to_first_token", "time_per_output_token", "request_duration")
    names = [*(f"{it}_seconds_count" for it in histograms), "generation_tokens_total"]
    babbler.wait_until_idle()
    before = list(map(babbler.metric, names))
    babbler.post("/v1/completions", prompt="Count", n=2, max_tokens=5, ignore_eos=True)
    assert [babbler.metric(it) - was for it, was in zip(names, before, strict=True)] == [
        2,
        2,
        2,
        10,
    ]

"""A grammar that is slow, large or lost holds up and fails only its own requests."""

import os
import signal
from contextlib import closing
from pathlib import Path

import pytest

from tests.frontend.test_frontend import assert_idle, submit, text
from tests.support import toy
from tests.support.serving import children
from whimbrel.core.errors import GenerationError, RequestError
from whimbrel.core.settings import EngineSettings
from whimbrel.executor import grammar_pool
from whimbrel.executor.grammar_pool import GrammarPool
from whimbrel.frontend.frontend import Frontend
from whimbrel.frontend.thread_client import ThreadClient


def start(folder, **flags):
    settings = EngineSettings(device="cpu", threads=1, max_num_seqs=4, **flags)
    return closing(Frontend(ThreadClient(str(folder), settings)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="module")
def frontend(folder):
    with start(folder) as frontend:
        yield frontend


def supervisor(frontend):
    task = f"/proc/self/task/{frontend.client._thread.native_id}"
    return int(Path(task, "children").read_text())


def test_others_run_while_a_mask_is_late(frontend):
    wanted, alone = text(submit(frontend)), text(submit(frontend, "[a-z]{600}", max_tokens=600))
    rounds = iter(submit(frontend, "[a-z]{600}", max_tokens=600))
    begun = next(deltas[0].text for deltas in rounds if deltas)
    with frontend.client.paused():
        (child,) = children(supervisor(frontend))
        os.kill(child, signal.SIGSTOP)
    assert text(submit(frontend)) == wanted
    assert sorted(text(submit(frontend, "ab", n=16))) == sorted(16 * "ab")  # in another process
    assert frontend.client.open_requests == 1
    os.kill(child, signal.SIGCONT)
    assert begun + text(rounds) == alone
    assert_idle(frontend)


def test_cheap_grammars_share_a_process_and_outlive_it(frontend):
    regexes = "([a-m]{4}-[0-9]{3},){70}", "([n-z]{2}=[A-Z]{5};){70}"
    alone = [text(submit(frontend, regex, max_tokens=700)) for regex in regexes]
    with frontend.client.paused():
        streams = [iter(submit(frontend, regex, max_tokens=700)) for regex in regexes]
    begun = [next(deltas[0].text for deltas in rounds if deltas) for rounds in streams]
    with frontend.client.paused():
        (child,) = children(supervisor(frontend))
        os.kill(child, signal.SIGKILL)
    assert [start + text(rounds) for start, rounds in zip(begun, streams, strict=True)] == alone
    assert_idle(frontend)


@pytest.mark.slow
@pytest.mark.parametrize("regex", ["a?" * 100_000, "[0-9]{4}" + ".?" * 100_000], ids=len)
def test_a_costly_grammar_is_refused_alone(frontend, regex):
    costly = submit(frontend, regex, max_tokens=4000, ignore_eos=True)
    assert text(submit(frontend, "ab")) == "ab"
    with pytest.raises(RequestError, match="pattern cannot be enforced: it is too costly"):
        costly.wait()
    assert_idle(frontend)


def test_a_cancelled_grammar_ends_its_process(frontend):
    costly = submit(frontend, "a?" * 100_000)
    assert text(submit(frontend, "ab")) == "ab"
    costly.cancel()
    assert text(submit(frontend, "cd")) == "cd"
    assert len(children(supervisor(frontend))) <= 1  # the last one may still be on its way out


def test_more_grammars_than_processes_take_turns(frontend):
    handles = {f"{i}x": submit(frontend, f"{i}x", n=2) for i in range(20)}
    assert all(sorted(text(each)) == sorted(2 * word) for word, each in handles.items())
    assert_idle(frontend)


def test_a_lost_supervisor_is_replaced(frontend):
    assert text(submit(frontend, "ab")) == "ab"
    with frontend.client.paused():
        os.kill(pid := supervisor(frontend), signal.SIGSTOP)
        lost = submit(frontend, "cd")
    with frontend.client.paused():
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(GenerationError, match="grammar"):
        lost.wait()
    assert text(submit(frontend, "ef")) == "ef"


def test_a_late_mask_only_ends_a_run_of_draft_tokens(frontend, folder, monkeypatch):
    regex, receive = r"([\x00-\x7f]{5}-){20}", GrammarPool.receive
    wanted = text(submit(frontend, regex, max_tokens=200))

    def deaf_within_a_step(pool, seconds, awaited=None):
        if seconds is not None:
            receive(pool, seconds, awaited)

    monkeypatch.setattr(GrammarPool, "receive", deaf_within_a_step)
    with start(
        folder, speculative=str(folder), speculative_steps=3, speculative_adaptive=False
    ) as drafting:
        extra = []  # accepted draft tokens so far
        for seconds in None, 10:
            monkeypatch.setattr(grammar_pool, "_DRAFT_SECONDS", seconds)
            assert text(submit(drafting, regex, max_tokens=200)) == wanted
            extra.append(drafting.client.stats.accepted - drafting.client.stats.verified)
    assert extra[0] == 0 < extra[1]

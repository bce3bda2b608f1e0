"""Pages leave a small device and come back, amid everything else that the scheduler does."""

import threading
import time
from unittest.mock import Mock

import pytest

from tests.support.engine import Answer, random_prompt, run, run_and_cancel_some
from tests.support.tiers import HIT, PARAMS, PROMPT, ask, page_files, saving
from tests.support.tiny import HYBRID
from whimbrel.core import progress
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.engine.transfers import restoring
from whimbrel.tiers.disk import Disk

LONG = PARAMS | {"max_tokens": 70}
PROMPTS = [random_prompt(length, seed=length) for length in (150, 64, 33, 1, 97, 128)]
PROMPTS += [PROMPTS[0][:100] + random_prompt(20), PROMPTS[1]]


@pytest.mark.parametrize("kind", ["gemma2", HYBRID])
@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_amid_preemption_and_cancellation(tiny, tmp_path, monkeypatch, kind, like_a_gpu):
    """Every answer, and every page that is saved, is that of an engine with room for all."""
    flags = {"speculative": "ngram", "speculative_adaptive": False} if like_a_gpu else {}
    with saving(tiny(kind), tmp_path / "roomy", **flags) as engine:
        alone = [run(engine, [prompt], **LONG)[0] for prompt in PROMPTS]
    flags |= {"max_total_tokens": 320, "max_num_batched_tokens": 50, "max_state_snapshots": 1}
    flags |= {"host_cache_size": "200k"} if like_a_gpu else {}
    with saving(tiny(kind), tmp_path / "tight", **flags) as engine:
        monkeypatch.setattr(engine.ops, "steps_ahead", int(like_a_gpu))
        answers, cancelled = run_and_cancel_some(engine, PROMPTS * 3, **LONG)
        assert engine.load().preemptions
        assert not any(group.pool.in_use for group in engine._scheduler.groups)
        (again,) = run(engine, PROMPTS[:1], **LONG)
    for id, (answer, expected) in enumerate(zip(answers, alone * 3, strict=True)):
        assert answer.logprobs == expected.logprobs[: len(answer.tokens) if id in cancelled else 99]
    assert again == alone[0] and again.cached_tokens == HIT
    roomy = {path.name: path.read_bytes() for path in page_files(tmp_path / "roomy")}
    shared = [path for path in page_files(tmp_path / "tight") if path.name in roomy]
    assert len(shared) > 30 and all(path.read_bytes() == roomy[path.name] for path in shared)


@pytest.mark.parametrize(("size", "cached"), [("1M", HIT), ("70k", 0)])
def test_host_memory_alone(tiny, size, cached):
    flags = {"device": "torch:cpu", "max_total_tokens": 160, "max_num_batched_tokens": HIT}
    others = [random_prompt(150, seed) for seed in (1, 2)]
    with saving(tiny("llama"), None, host_cache_size=size, **flags) as engine:
        cold, *_, warm = (run(engine, [each], **PARAMS)[0] for each in (PROMPT, *others, PROMPT))
    assert warm == cold and warm.cached_tokens == cached


def test_a_full_folder_keeps_the_start_of_the_latest_prompt(tiny, tmp_path):
    ask(tiny("llama"), tmp_path, random_prompt(135, seed=1))
    limit = 3 * page_files(tmp_path)[0].stat().st_size + 3 * 4096
    ask(tiny("llama"), tmp_path, cache_size=limit)
    assert sum(path.stat().st_size for path in page_files(tmp_path)) <= limit
    assert ask(tiny("llama"), tmp_path, cache_size=limit).cached_tokens == 96


@pytest.mark.parametrize("stuck", ["find", "read", "write"])
def test_a_disk_that_hangs_holds_up_no_stream(tiny, tmp_path, monkeypatch, stuck):
    cold, freed, original = ask(tiny("llama"), tmp_path), threading.Event(), getattr(Disk, stuck)
    monkeypatch.setattr(Disk, stuck, lambda *given: freed.wait() and original(*given))
    monkeypatch.setattr(restoring, "_PATIENCE_SECONDS", 600)
    with saving(tiny("llama"), tmp_path, max_total_tokens=320) as engine:
        engine.add(Request(-1, PROMPT, SamplingParams(**PARAMS)))
        engine.add(Request(-2, [1], SamplingParams(max_tokens=100, ignore_eos=True)))
        while not any(it.request_id == -2 and it.finish_reason for it in engine.step()):
            pass
        engine.cancel(-1)
        assert engine.load().pages_in_use == 0
        engine.transfers._restorer.forget()
        monkeypatch.setattr(restoring, "_PATIENCE_SECONDS", 0.05)
        assert run(engine, [random_prompt(200, seed=1), PROMPT], **PARAMS)[1] == cold
        freed.set()


@pytest.mark.parametrize("stuck", ["find", "read"])
def test_a_disk_that_hangs_is_waited_for_once(tiny, tmp_path, monkeypatch, stuck):
    cold, freed, original = ask(tiny("llama"), tmp_path), threading.Event(), getattr(Disk, stuck)
    other = ask(tiny("llama"), tmp_path, PROMPTS[0])

    def hang(*given):
        monkeypatch.setattr(restoring, "_PATIENCE_SECONDS", 0)
        freed.wait(4)
        return original(*given)

    monkeypatch.setattr(Disk, stuck, hang)
    with saving(tiny("llama"), tmp_path) as engine:
        assert run(engine, [PROMPT], **PARAMS) == [cold]
        monkeypatch.setattr(restoring, "_PATIENCE_SECONDS", 600)
        started = time.monotonic()
        assert run(engine, [PROMPTS[0]], **PARAMS) == [other]
        assert time.monotonic() - started < 2  # so the disk has not answered yet
        freed.set()


def test_a_long_fetch_shows_progress_and_lets_a_short_one_pass(tiny, tmp_path, monkeypatch):
    long, short, freed, read = random_prompt(900, 1), PROMPT[:40], threading.Event(), Disk.read
    cold = [ask(tiny("llama"), tmp_path, prompt) for prompt in (long, short)]
    monkeypatch.setattr(Disk, "read", lambda *given: freed.wait() and read(*given))
    with saving(tiny("llama"), tmp_path) as engine:
        engine.add(Request(-1, long, SamplingParams(**PARAMS)))
        engine.add(Request(-2, short, SamplingParams(**PARAMS)))
        answers = {-1: Answer(), -2: Answer()}
        while not answers[-2].finish_reason:
            for output in engine.step():
                answers[output.request_id].take(output)
        freed.set()
        assert answers == {-1: Answer(), -2: cold[1]}

        monkeypatch.setattr(progress, "_listener", Mock(last=-1e9))
        monkeypatch.setattr("whimbrel.layers.linear.note_progress", lambda: None)
        while engine.busy:
            for output in engine.step():
                answers[output.request_id].take(output)
        assert progress._listener.report.called
    assert answers[-1] == cold[0] and answers[-1].cached_tokens == 896


def test_a_snapshot_that_still_waits_for_its_copy(tiny, tmp_path):
    """Prompts end on a border in one step, and each takes the page of the last one's snapshot."""
    prompts = [random_prompt(64, seed) for seed in range(3)]
    with saving(tiny(HYBRID), tmp_path, max_num_seqs=3, max_state_snapshots=1) as engine:
        run(engine, prompts, max_tokens=2)
    turns = [[*prompt, 7] for prompt in prompts]
    with saving(tiny(HYBRID), tmp_path) as engine, saving(tiny(HYBRID), None) as plain:
        answers = run(engine, turns, **PARAMS)
        assert answers == run(plain, turns, **PARAMS)
    assert any(answer.cached_tokens for answer in answers)

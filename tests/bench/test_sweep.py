"""`whimbrel bench --sweep`: its arithmetic, its fairness and its output."""

import json
import os
import re
import time
from types import SimpleNamespace

import pytest

from tests.support import toy
from tests.support.serving import serving, whimbrel
from whimbrel import LLM
from whimbrel.bench.client import Client, ServerError
from whimbrel.bench.load import ServerTarget, Spread, Timing
from whimbrel.bench.model import ModelTarget
from whimbrel.bench.sweep import measure_point
from whimbrel.cli import parse, run
from whimbrel.cli.sweep_report import report_sweep
from whimbrel.core.errors import SettingsError, WhimbrelError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("babbler"))


def scripted(wave):
    """A target whose answers should have 5 tokens."""
    return SimpleNamespace(max_tokens=5, wave=wave, refusal=lambda _: None, preemptions=lambda: 0)


def steady(streams):
    return [Timing(0, 1, 1 + streams, 5)] * streams


def test_a_point_counts_neither_the_warm_up_nor_the_time_between_waves():
    waves = iter(
        [
            [Timing(0, 50, 90, 5), Timing(0, 50, 90, 5)],
            [Timing(100, 101, 103, 5), Timing(100, 102, 106, 5)],
            [Timing(200, 202, 206, 5), Timing(200, 203, 214, 5)],
        ]
    )
    point = measure_point(scripted(lambda _: next(waves)), streams=2, requests=3)
    assert (point.requests, point.seconds, point.output_tokens) == (4, 20, 20)
    assert (point.output_tokens_per_second, point.stream_tokens_per_second) == (1, 1)
    assert point.time_to_first_token_ms == Spread(median=2000, p99=3000, worst=3000)
    assert point.time_per_output_token_ms == Spread(median=1000, p99=2750, worst=2750)
    assert point.warnings == []


def test_answers_that_end_early_or_come_whole_are_reported():
    point = measure_point(scripted(lambda _: [Timing(0, 1, 5, 5), Timing(0, 2, 2, 1)]), 2, 2)
    assert point.warnings == ["1 of 2 answers ended early"]
    assert point.time_per_output_token_ms.median == 1000
    with pytest.raises(WhimbrelError, match="in one piece"):
        measure_point(scripted(lambda _: [Timing(0, 1, 1, 5)]), 1, 1)


def test_a_model_is_timed_on_uncached_prompts(model, monkeypatch):
    clock, results = SimpleNamespace(now=100.0), []
    with LLM(model, device="cpu", threads=1) as llm:
        step, generate = llm._engine.step, llm.generate

        def slow_step():
            clock.now += 1
            return step()

        def kept(*arguments, **keywords):
            results.extend(new := generate(*arguments, **keywords))
            return new

        monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
        monkeypatch.setattr(llm._engine, "step", slow_step)
        monkeypatch.setattr(llm, "generate", kept)
        target = ModelTarget(llm, prompt_tokens=100, max_tokens=10)
        for streams in 1, 4:
            point = measure_point(target, streams, requests=4)
            assert (point.output_tokens_per_second, point.warnings) == (streams, [])
            assert point.time_to_first_token_ms.worst == 1000
            assert point.time_per_output_token_ms.worst == 1000
    assert [each.num_cached_tokens for each in results] == [0] * (5 + 8)


def test_a_model_refuses_exactly_the_counts_that_its_cache_cannot_hold(model):
    with LLM(model, device="cpu", threads=1, max_total_tokens=512) as llm:
        target = ModelTarget(llm, prompt_tokens=29, max_tokens=100)
        assert target.refusal(4) is None and measure_point(target, 4, 1).warnings == []
        assert target.refusal(5) == "the cache holds 512 tokens, and they need 640"
        assert "cache did not hold" in measure_point(target, 5, 1).warnings[-1]
        with pytest.raises(SettingsError, match="exceed the context of 512"):
            ModelTarget(llm, prompt_tokens=500, max_tokens=13)


def test_the_command_sweeps_a_model_into_an_ascii_pipe(model):
    words = "bench", model, "--sweep", "--max-num-seqs=4", "--max-tokens=8", "--threads=1"
    env = os.environ | {"PYTHONIOENCODING": "ascii", "COLUMNS": "40"}
    result = whimbrel(*words, "--prompt-tokens=8", env=env, check=True)
    table, chart = result.stdout.split("\n\n")
    assert [row.split()[0] for row in table.splitlines()[2:]] == ["1", "2", "4"]
    assert "?" not in result.stdout and max(map(len, chart.splitlines())) == 40
    skipped = re.findall(r"skipping (\d+) streams: --max-num-seqs is 4", result.stderr)
    assert skipped == ["8", "16", "32", "64", "128", "256"]


def test_a_server_that_queues_or_preempts_is_found_out(model, capsys):
    with serving(model, "--max-num-seqs=2", "--max-total-tokens=1024", "--threads=1") as server:
        sizes = "--streams=5,1", "--prompt-tokens=4", "--max-tokens=300", "--requests=1"
        run(parse(["bench", "--url", server.url, "--json", *sizes]))
        one, five = json.loads(capsys.readouterr().out)["points"]
        assert (one["output_tokens"], one["warnings"], five["output_tokens"]) == (300, [], 1500)
        assert re.match(r"only \d decoded at once", five["warnings"][0])
        assert server.metric("generation_tokens_total") == 2 * 1800  # with the warm-up

        target = ServerTarget(Client(server.url), "m", prompt_tokens=4, max_tokens=900)
        server.openai.completions.create(
            model="m", prompt=["a", "b"], max_tokens=900, extra_body={"ignore_eos": True}
        )
        server.wait_until_idle()
        assert target.preemptions() == server.metric("preemptions_total") > 0


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("ending", [KeyboardInterrupt, ServerError])
def test_an_interrupt_or_an_error_keeps_the_points_so_far(capsys, ending, as_json):
    def wave(streams):
        if streams == 4:
            raise ending
        return steady(streams)

    with pytest.raises(ending):
        report_sweep(scripted(wave), [1, 2, 4, 8], requests=1, as_json=as_json)
    out = capsys.readouterr().out
    if as_json:
        assert [point["streams"] for point in json.loads(out)["points"]] == [1, 2]
    else:
        assert re.findall(r"o (\d)", out) == ["2", "1"]


def test_a_very_narrow_terminal_gets_the_table_alone(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    report_sweep(scripted(steady), [1, 2], requests=1, as_json=False)
    out, err = capsys.readouterr()
    assert out.splitlines()[-1].split() == [
        "2",
        "3.3",
        "2.0",
        "1,000.0",
        "1,000.0",
        "500.00",
        "500.00",
    ]
    assert err == "the chart needs 32 columns\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sweep --concurrency=2", "takes --streams"),
        ("--sweep --max-tokens=1", "2 or more"),
        ("--max-tokens=8", "only a load"),
        ("--streams=8,16 --max-num-seqs=4 --threads=1", "cannot run 8 streams: --max-num-seqs"),
    ],
)
def test_flags_that_cannot_work_are_refused(model, flags, cause):
    with pytest.raises(SettingsError, match=cause):
        run(parse(["bench", str(model), *flags.split()]))


@pytest.mark.parametrize("counts", ["", "1,,2", "0", "1-8"])
def test_bad_counts_are_refused(capsys, counts):
    with pytest.raises(SystemExit):
        parse(["bench", "m", f"--streams={counts}"])
    assert "--streams: must be" in capsys.readouterr().err

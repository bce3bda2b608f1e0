"""`whimbrel check` passes a sound engine, and finds one that is wrong at only some sizes."""

import numpy as np
import pytest
import tokenizers

from tests.support import toy
from whimbrel.backends.cpu.linear import CpuLinear
from whimbrel.backends.cpu.sampling import CpuSampling
from whimbrel.cli import parse, run


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toy.babbler(tmp_path_factory.mktemp("model"))


@pytest.fixture
def check(capsys):
    def check(model, *flags):
        """The exit status, and the rows of the table as lists of words."""
        status = 0
        try:
            run(parse(["check", str(model), "--device=cpu", "--threads=1", *flags]))
        except SystemExit as end:
            status = end.code
        return status, [line.split() for line in capsys.readouterr().out.splitlines()[1:-1]]

    return check


def test_a_sound_engine_passes(check, model):
    status, rows = check(model, "--quantization=int4", "--max-num-seqs=100")
    assert status == 0
    assert [int(row[0]) for row in rows] == [1] * 6 + [2, 8, 16, 24, 60, 100, 4]
    assert all(0 < float(row[-1]) < float(row[-2]) for row in rows)


def test_the_exact_path_differs_by_nothing(check, model):
    status, rows = check(model, "--dtype=float32", "--tolerance=0", "--max-model-len=100")
    assert status == 0
    assert [row[1] for row in rows if row[0] == "1"] == ["12", "24", "60", "76"]


@pytest.mark.parametrize("factor", [-1.0, np.nan])
def test_a_fault_at_one_batch_size_is_found(check, model, monkeypatch, factor):
    logits = CpuLinear.logits

    def wrong_for_16_rows(linear, x, weight, scale=1.0, soft_cap=None):
        is_hit = len(x) == 16 and linear.packer.dtype != np.float32
        return logits(linear, x, weight, scale * factor if is_hit else scale, soft_cap)

    monkeypatch.setattr(CpuLinear, "logits", wrong_for_16_rows)
    status, rows = check(model, "--dtype=bfloat16", "--max-num-seqs=16")
    assert status == 1
    assert [row[0] for row in rows if row[-1] == "large"] == ["16"]


def test_a_sampler_that_misses_the_likeliest_token_is_found(check, model, monkeypatch):
    """Its logprobs are right, and a mask leaves it no choice in the other rows."""
    sample, kept = CpuSampling.sample, []

    def of_the_least_likely(sampling, logits, *others):
        minus_one = np.full((len(logits), 1), -1, np.float32)
        kept.append(minus_one)  # a recording reads it again
        return sample(sampling, sampling.native.scale_rows(logits, minus_one), *others)

    monkeypatch.setattr(CpuSampling, "sample", of_the_least_likely)
    status, rows = check(model, "--dtype=bfloat16", "--max-num-seqs=4", "--max-model-len=64")
    assert status == 1
    assert [row[4] for row in rows if row[-1] == "large"] == ["greedy"]


def test_float32_is_held_to_less_than_rounding(check, model, monkeypatch):
    logits, seen = CpuLinear.logits, []

    def a_little_off(ops, x, weight, scale=1.0, soft_cap=None):
        seen.append(ops)  # only one of the two engines is to be off
        return logits(ops, x, weight, scale * (1.005 if ops is seen[0] else 1), soft_cap)

    monkeypatch.setattr(CpuLinear, "logits", a_little_off)
    flags = "--dtype=float32", "--max-num-seqs=2", "--max-model-len=64"
    assert check(model, *flags)[0] == 1
    seen.clear()
    assert check(model, *flags, "--tolerance=1")[0] == 0


def test_a_tokenizer_that_cannot_write_english(check, tmp_path):
    folder = toy.babbler(tmp_path)
    tokenizers.Tokenizer(tokenizers.models.BPE({"Ġw0": 0}, [])).save(f"{folder}/tokenizer.json")
    assert check(folder, "--max-num-seqs=2", "--max-model-len=64")[0] == 0

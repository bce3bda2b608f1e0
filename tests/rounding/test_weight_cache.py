"""The cache of rounded weights on disk."""

import os
import shutil
import signal
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

from tests.distributed.test_shares import answers_of, in_threads
from tests.support import toy
from tests.support.engine import open_engine
from tests.support.rollouts import answer, fresh, open_llm
from tests.support.tiny import edit_config, save, tiny_model
from whimbrel.loader import rounding, weight_cache
from whimbrel.ops.deferred import DeferredRounding

INT4 = {"quantization": "int4"}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WHIMBREL_WEIGHT_CACHE", str(folder := tmp_path / "cache"))
    return folder


@pytest.fixture
def model(tmp_path):
    return save(tiny_model("qwen2"), tmp_path / "model")  # which has biases


@pytest.fixture
def launch():
    """Gives a model's answer, and whether its weights had to be rounded."""
    with patch.object(
        DeferredRounding, "round", autospec=True, side_effect=DeferredRounding.round
    ) as spy:

        def launch(folder, **flags):
            spy.reset_mock()
            engine = open_engine(folder, **{"device": "cpu", "threads": 1} | INT4 | flags)
            return answers_of(engine), spy.called

        yield launch


@pytest.mark.parametrize("quantization", ["int4", "int8", "fp8"])
def test_the_second_launch_maps_the_same_bits(cache, model, launch, quantization):
    expected, _ = launch(model, quantization=quantization, weight_cache=False)
    assert not cache.exists()
    assert launch(model, quantization=quantization) == (expected, True)
    assert launch(model, quantization=quantization, threads=2, max_model_len=99) == (
        expected,
        False,
    )
    assert cache.stat().st_mode & 0o077 == 0


def test_a_damaged_entry_is_made_again(cache, model, launch):
    expected, _ = launch(model)
    (path,) = cache.iterdir()
    whole = path.read_bytes()

    def flipped(at):
        return whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]

    at = len(whole) // 2 // 4096 * 4096
    swapped = whole[:at] + whole[at + 8 : at + 16] + whole[at : at + 8] + whole[at + 16 :]
    for damaged in (
        swapped,
        b"",
        whole[:-1],
        flipped(16),
        flipped(4096),
        flipped(len(whole.rstrip(b"\0")) - 1),
    ):
        path.write_bytes(damaged)
        assert launch(model) == (expected, True)
        assert path.read_bytes() == whole


def test_a_stale_entry_is_replaced(cache, tmp_path, launch, monkeypatch):
    monkeypatch.setattr("whimbrel.checkpoint.folder.FINGERPRINT_SAMPLES", 2)  # as in a large file
    model = toy.babbler(tmp_path / "model")
    weights = model / "model.safetensors"

    def edit_one_byte():
        before = weights.stat()
        with weights.open("r+b") as file:
            file.seek(-7, os.SEEK_END)
            file.write(b"\x55")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    launch(model)
    for change in (
        edit_one_byte,
        lambda: edit_config(model, rms_norm_eps=0.1),
        lambda: toy.byte_tokenizer(["the"]).save(str(model / "tokenizer.json")),
        lambda: monkeypatch.setattr(weight_cache, "VERSION", 2),
        lambda: monkeypatch.setattr(rounding, "_installation", lambda: "an upgrade"),
    ):
        change()
        assert launch(model)[1]
        assert len(list(cache.iterdir())) == 1
    assert launch(model, hf_overrides={"rope_theta": 5.0})[1]


def test_each_flag_that_changes_the_bytes_has_its_own_entry(cache, model, launch):
    launch(model)
    others = {"calibrate": False, "dtype": "float32", "kv_cache_dtype": "fp8", "enable_lora": True}
    for name, value in others.items():
        assert launch(model, **{name: value})[1]
    assert not launch(model)[1]


def test_the_entry_used_longest_ago_gives_way(cache, model, tmp_path, launch, caplog):
    second, third = (shutil.copytree(model, tmp_path / name) for name in "bc")
    launch(model)
    (size,) = (path.stat().st_size for path in cache.iterdir())
    (other := cache / "notes.txt").write_bytes(bytes(2**20))
    order = second, model, third, model, third, second
    rounded = [launch(it, weight_cache_size=5 * size // 2)[1] for it in order]
    assert rounded == [True, False, True, False, False, True]
    assert other.exists() and len(list(cache.iterdir())) == 3
    assert [launch(model, weight_cache_size="1K")[1] for _ in "12"] == [True, True]
    assert "exceed weight_cache_size" in caplog.text


def write(cache, name, *, limit=2**20, ranks=1):
    """Store an entry of two pages."""
    weight_cache.CacheEntry(cache, name, 0, [9], limit).write([np.ones(9, np.uint8)], 1, ranks)
    return sorted(path.suffix for path in cache.glob("*"))


def test_a_killed_write_is_cleared_away(cache):
    program = """
import os, signal
from whimbrel.loader import weight_cache as cache
cache._in_huge_pages = lambda _: [bytes(2**14), os.kill(os.getpid(), signal.SIGKILL)]
cache.CacheEntry(cache.cache_folder(), "killed", 0, [0], 2**20).write([], 1, 1)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert [path.suffix for path in cache.iterdir()] == [".partial"]
    assert write(cache, "next") == [".weights"]


def test_writers_at_once_share_the_limit(cache, caplog):
    def meanwhile(*_):
        patcher.stop()
        assert write(cache, "second", limit=2**14) == [".partial", ".weights"]
        return 0

    write(cache, "old")
    (patcher := patch.object(weight_cache, "_checksum", meanwhile)).start()
    assert write(cache, "first", limit=2**14) == [".weights"] * 2
    assert not caplog.text
    assert write(cache / "ranks", "share", limit=2**14, ranks=3) == []
    assert "exceed weight_cache_size" in caplog.text


def test_a_folder_that_cannot_be_written_costs_only_time(cache, model, launch, caplog):
    expected = launch(model, weight_cache=False)
    cache.write_text("a file, which stops root too")
    assert launch(model) == expected
    assert f"not cached in {cache}" in caplog.text


@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_an_update_never_reaches_the_file(cache, model, tmp_path, quantization):
    before = fresh(model, quantization=quantization)
    (path,), new = cache.iterdir(), tiny_model("qwen2", 1)
    stored = path.read_bytes()
    expected = fresh(save(new, tmp_path / "new"), quantization=quantization, weight_cache=False)
    with open_llm(model, quantization=quantization) as llm:
        assert llm._engine.ops.mapped_bytes and answer(llm) == before
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(new.state_dict())
        assert answer(llm) == expected
        assert path.read_bytes() == stored


def test_all_ranks_round_again_if_one_must(cache, model):
    def launch():
        return in_threads(model, 2, lambda it: (answers_of(it), bool(it.ops.mapped_bytes)), **INT4)

    (expected, _), _ = launch()
    assert launch() == [(expected, True)] * 2
    next(cache.iterdir()).unlink()
    assert launch() == [(expected, False)] * 2

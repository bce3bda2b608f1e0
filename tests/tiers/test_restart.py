"""A new engine finds the pages of an earlier one, unless they would have other bits."""

import os
import shutil
import subprocess
import sys

import pytest
import safetensors.numpy

from tests.support import toy
from tests.support.adapters import adapted, answer, logprobs
from tests.support.drafts import random_head
from tests.support.engine import random_prompt, run
from tests.support.gpu import HALF, open_gpu
from tests.support.serving import PATIENCE, children, serving, serving_several, until
from tests.support.tiers import HIT, PARAMS, PROMPT, ask, check_restart, page_files, saving
from tests.support.tiny import HYBRID, tiny_model
from tests.support.vision import SCORED, asking, picture, scores
from whimbrel import LLM, SamplingParams, WhimbrelError, _native
from whimbrel.core.changes import Sleep, Update, WakeUp
from whimbrel.loader import identity, loading, sample

slow = pytest.mark.slow


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", HYBRID, "deepseek_v4"])
def test_every_kind_of_cache(tiny, tmp_path, kind):
    check_restart(tiny(kind), tmp_path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # in Triton's interpreter
@pytest.mark.parametrize("device", ["reference", "torch:cpu", pytest.param("cuda", marks=slow)])
def test_every_back_end(tiny, tmp_path, monkeypatch, device):
    monkeypatch.setattr("whimbrel.loader.device._open_gpu", lambda _, dtype, __: open_gpu(dtype))
    sizes = {"max_num_batched_tokens": HIT, "max_total_tokens": 512}  # for the same chunks
    check_restart(tiny(HYBRID), tmp_path, device=device, dtype=HALF, **sizes)


@slow
@pytest.mark.parametrize("layout", [{"tp": 2}, {"tp": 2, "dp": 2}])
def test_ranks_use_only_the_pages_that_all_have(tiny, tmp_path, layout):
    cold = ask(tiny("llama"), tmp_path, **layout)
    with saving(tiny("llama"), tmp_path, max_total_tokens=160, **layout) as engine:
        assert run(engine, [PROMPT], **PARAMS)[0].cached_tokens == HIT
        damaged = page_files(tmp_path)[0]
        run(engine, [random_prompt(150, seed) for seed in (1, 2)], **PARAMS)
        while engine.save():
            pass
        damaged.write_bytes(damaged.read_bytes()[:-1])
        (again,) = run(engine, [PROMPT], **PARAMS)
    assert again == cold and again.cached_tokens < HIT


@pytest.mark.parametrize(
    ("kind", "draft"),
    [("llama", "llama"), (HYBRID, HYBRID), ("llama", "eagle"), (HYBRID, "dflash")],
)
def test_a_draft_catches_up_on_restored_pages(tiny, tmp_path, kind, draft):
    """The model drafts for itself, or a head reads its features. Either drafts as it did cold."""
    head = draft != kind and random_head(tiny_model(kind), draft).save(tmp_path / "head")
    flags = {"speculative": head or tiny(draft), "max_total_tokens": 192}
    flags |= {"speculative_adaptive": False, "max_state_snapshots": 1}
    with saving(tiny(kind), tmp_path, **flags) as engine:
        answers, accepted = [], []
        for prompt in PROMPT, random_prompt(170, seed=1), PROMPT:
            before = engine.load()
            answers += run(engine, [prompt], **PARAMS | {"max_tokens": 20, "temperature": 0})
            accepted.append(engine.load().verified - before.verified)
    assert answers[2] == answers[0] and answers[2].cached_tokens == HIT
    assert accepted[2] == accepted[0] > 0


def test_what_changes_the_bits_changes_the_key(tiny, tmp_path, monkeypatch):
    model, folder = shutil.copytree(tiny("llama"), tmp_path / "model"), tmp_path / "cache"
    ask(tiny("llama"), folder)
    assert ask(model, folder, threads=2, max_model_len=200).cached_tokens == HIT
    for flags in (
        {"quantization": "int8"},
        {"dtype": "bfloat16"},
        {"kv_cache_dtype": "fp8"},
        {"device": "reference"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
    ):
        assert ask(model, folder, **flags).cached_tokens == 0, flags
    with monkeypatch.context() as patch:
        patch.setenv("WHIMBREL_ISA", "portable")
        assert ask(model, folder).cached_tokens == 0
    with monkeypatch.context() as patch:
        patch.setattr(identity, "_code_digest", lambda: "another build")
        assert ask(model, folder).cached_tokens == 0

    path = model / "model.safetensors"  # one value, in place, with the old time
    old, tensors = path.stat(), safetensors.numpy.load_file(path)
    tensors["model.layers.0.input_layernorm.weight"][0] += 1
    path.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert path.stat().st_size == old.st_size
    assert ask(model, folder).cached_tokens == 0
    assert ask(tiny("llama"), folder).cached_tokens == HIT


def test_bf16_products_change_the_key(tiny, tmp_path, monkeypatch):
    """Ice Lake and Zen 4 have the same instruction set, and only the second has them."""
    for has_them, cached in (False, 0), (True, 0), (False, HIT):
        monkeypatch.setattr(_native.Cpu, "multiplies_bfloats", has_them)
        assert ask(tiny("llama"), tmp_path).cached_tokens == cached


def test_the_sample_of_int4_changes_the_key(tiny, tmp_path, monkeypatch):
    folder, flags = tmp_path / "cache", {"quantization": "int4"}
    first = ask(tiny("llama"), folder, **flags)
    assert ask(tiny("llama"), folder, **flags).cached_tokens == HIT  # with cached weights

    toy.byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    flags |= {"tokenizer": tmp_path, "weight_cache": False}
    assert ask(tiny("llama"), folder, **flags) == ask(tiny("llama"), None, **flags) != first
    (tmp_path / "sample.txt").write_text(sample.TEXT.read_text()[::-1])
    monkeypatch.setattr(sample, "TEXT", tmp_path / "sample.txt")
    assert ask(tiny("llama"), folder, **flags).cached_tokens == 0


def test_weights_that_are_replaced_before_they_are_hashed(tiny, tmp_path, monkeypatch):
    model, folder = shutil.copytree(tiny("llama"), tmp_path / "model"), tmp_path / "cache"
    new, open_tiers = tiny("llama", seed=1), loading.open_tiers
    ask(model, folder)

    def replacing(*given):
        (model / "model.safetensors").unlink()
        shutil.copy(new / "model.safetensors", model)
        return open_tiers(*given)

    with monkeypatch.context() as patch, pytest.raises(WhimbrelError, match="changed while"):
        patch.setattr(loading, "open_tiers", replacing)
        ask(model, folder)
    assert ask(model, folder) == ask(new, None)


@slow
def test_adapters_go_by_their_content(tiny, tmp_path):
    def answered(seed, name):
        request, _ = adapted(tiny_model("llama"), tmp_path / name, seed)
        with LLM(tiny("llama"), device="cpu", enable_lora=True, cache_dir=tmp_path) as llm:
            (result,) = answer(llm, [request], [PROMPT])
        return result.num_cached_tokens, logprobs(result)

    _, cold = answered(0, "a")
    assert answered(1, "a")[0] == 0
    assert answered(0, "b") == (HIT, cold)


@slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_images_go_by_their_pixels(vision, tmp_path, kind):
    def answered(seed):
        chat = asking("Is", picture(75, 41, seed), "a bird on the mud, or is it not one? " * 2)
        with vision(kind).open(cache_dir=tmp_path) as llm:
            (result,) = llm.chat(chat, SCORED, use_tqdm=False)
        return result.num_cached_tokens, scores(result)

    (_, cold), (other, _), (cached, warm) = map(answered, [0, 1, 0])
    assert other == 0 and cached >= 64 and warm == cold


@pytest.mark.parametrize("tiers", [{}, {"host_cache_size": "1M"}])
def test_no_tier_serves_old_weights(tiny, tmp_path, tiers):
    old, new, folder = tiny("llama"), tiny("llama", seed=1), tmp_path / "cache"
    expected = ask(new, None)
    with saving(old, folder, max_total_tokens=160, **tiers) as engine:
        before, _ = run(engine, [PROMPT, random_prompt(150, seed=1)], **PARAMS)
        assert not engine.change(Update(str(new))).error
        assert run(engine, [PROMPT], **PARAMS) == [expected] != [before]
    assert ask(new, folder) == expected
    assert ask(old, folder) == before


def test_pages_that_sleep_freed_are_not_saved(tiny, tmp_path):
    with saving(tiny("llama"), tmp_path) as engine:
        before = run(engine, [PROMPT], **PARAMS)
        engine.change(Sleep(1))
        engine.change(WakeUp())
    assert [ask(tiny("llama"), tmp_path)] == before


def test_an_idle_llm_saves_and_a_forked_child_does_without(tiny, tmp_path):
    params = SamplingParams(**PARAMS)
    with LLM(tiny("llama"), device="cpu", threads=1, cache_dir=tmp_path, cache_size="1M") as llm:
        llm.generate(PROMPT, params, use_tqdm=False)
        until(lambda: len(page_files(tmp_path)) == 4)
        if not (child := os.fork()):
            try:
                llm.generate(random_prompt(100, seed=1), params, use_tqdm=False)
                llm.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert len(page_files(tmp_path)) == 4


@slow
def test_an_llm_saves_when_python_exits(tiny, tmp_path):
    program = f"""
from whimbrel import LLM, SamplingParams
from whimbrel.engine.transfers.saving import Saver
original = Saver.save_released
Saver.save_released = lambda *all: __import__("time").sleep(0.3) or original(*all)
llm = LLM({str(tiny("llama"))!r}, device="cpu", cache_dir={str(tmp_path)!r})
llm.generate({PROMPT}, SamplingParams(max_tokens=1))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=PATIENCE)
    assert ask(tiny("llama"), tmp_path).cached_tokens == HIT


@slow
def test_sigterm_saves_a_request_that_is_cut_off(tiny, tmp_path):
    body = {"prompt": PROMPT, "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    longer = {"max_position_embeddings": 32_768}
    flags = f"--cache-dir={tmp_path}", "--cache-size=1G", "--drain-timeout=0", "--threads=1"
    flags += "--device=cpu", '--hf-overrides={"max_position_embeddings": 32768}'
    with serving(tiny("llama"), *flags) as server:
        reply = server.send("/v1/completions", body).getresponse()
        assert reply.readline().startswith(b"data: {")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log
    assert ask(tiny("llama"), tmp_path, hf_overrides=longer).cached_tokens == HIT


@slow
def test_a_model_that_unloads_keeps_its_pages_and_a_reset(tmp_path):
    models = {name: toy.babbler(tmp_path / name, layers=size) for size, name in enumerate("ab", 1)}

    def load_and_ask():
        body = {"prompt": PROMPT, "max_tokens": 5, "temperature": 0, "logprobs": 0}
        reply = server.post("/v1/completions", model="a", **body)
        until(lambda: not children(server.process.pid))
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, reply["choices"][0]["logprobs"]

    flags = f"--cache-dir={tmp_path / 'cache'}", "--keep-alive=0", "--device=cpu"
    with serving_several(models, *flags) as server:
        _, cold = load_and_ask()
        assert load_and_ask() == (HIT, cold)
        server.post("/reset_prefix_cache")
        assert [load_and_ask(), load_and_ask()] == [(0, cold), (HIT, cold)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"cache_size": 20}, "cache_size is 20 bytes, but a page takes"),
        ({"cache_size": "lots"}, "cache_size must be a positive integer"),
        ({"cache_size": "1G", "cache_dir": None}, "cache_size needs cache_dir"),
        ({"prefix_cache": False}, "need prefix_cache"),
        ({"cache_dir": __file__}, "cache_dir: cannot use .*: Not a directory"),
        ({"host_cache_size": 2**50}, "host_cache_size is .* is free"),
    ],
)
def test_refusals(tiny, tmp_path, flags, message):
    with pytest.raises(WhimbrelError, match=message):
        ask(tiny("llama"), tmp_path, **flags)

"""Whole models and the commands with `--device npu`."""

import sys
from functools import partial

import numpy as np
import pytest

from tests.backends.npu import stand_in
from tests.backends.npu.conftest import needs_stand_in
from tests.support import toy
from tests.support.engine import open_engine, random_prompt, run
from tests.support.tiny import FAMILIES, oracle_logprobs, rounded, save, tiny_model
from whimbrel import cli
from whimbrel.core.errors import SettingsError

SMALL = {"max_num_batched_tokens": 96, "max_num_seqs": 4, "max_total_tokens": 2048}
QUICK = ("llama", "qwen3", "gemma3_text", "qwen3_moe")
start = partial(open_engine, device="npu", dtype="float16", **SMALL)


def errors(model, prompts, answers):
    """How far each logprob of the prompts and answers is from transformers'."""
    found = []
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = oracle_logprobs(model, prompt + answer.tokens)
        rows = enumerate(answer.prompt_logprobs + answer.logprobs)
        found.append([abs(each.logprob - expected[row, each.token]) for row, each in rows])
    return found


@pytest.mark.parametrize(
    "family",
    [*QUICK, *(pytest.param(it, marks=pytest.mark.slow) for it in FAMILIES if it not in QUICK)],
)
def test_family(npu, tmp_path, family):
    """By medians, since in 16 bits a router may now and then choose otherwise."""
    model, dtype, tolerance = tiny_model(family), "float16", 0.02
    if family.startswith("gemma"):  # which float16 cannot hold
        dtype, tolerance = "bfloat16", 0.15
    elif hasattr(model.config, "index_topk"):  # in 16 bits its keys are FP8, unlike transformers'
        dtype, tolerance = "float32", 0.001
    engine = start(save(model := rounded(model, dtype), tmp_path), dtype=dtype)
    prompts = [random_prompt(length, length) for length in (150, 9, 124)]
    params = {"max_tokens": 8, "seed": 1, "logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True}
    for each in errors(model, prompts, run(engine, prompts, **params)):
        assert max(np.median(each[:-8]), np.median(each[-8:])) < tolerance


@pytest.mark.parametrize("topk", [1, 3])
def test_speculation(npu, tmp_path, topk):
    model = rounded(tiny_model("llama"), "float16")
    flags = {"speculative_steps": 3, "speculative_topk": topk, "speculative_adaptive": False}
    engine = start(save(model, tmp_path), speculative=tmp_path, **flags)
    prompts = [random_prompt(length) for length in (5, 120)]
    answers = run(engine, prompts, max_tokens=16, temperature=0, logprobs=0, prompt_logprobs=0)
    assert max(map(max, errors(model, prompts, answers))) < 0.03
    assert engine.load().accept_length > 2 and not engine.ops.limits.met


@needs_stand_in
def test_a_decode_step_is_five_kinds_of_fused_op(npu, tmp_path):
    engine = start(save(tiny_model("qwen3", num_hidden_layers=2), tmp_path))

    def calls(tokens):
        stand_in.calls.clear()
        run(engine, [random_prompt(n, tokens) for n in (3, 9, 20)], max_tokens=tokens, seed=0)
        return stand_in.calls.copy()

    assert calls(3) - calls(2) == {
        "npu_rms_norm": 1 + 2 * 2,  # the first norm, and those of queries and keys
        "npu_add_rms_norm": 2 * 2,
        "npu_rotary_mul": 2,
        "npu_swiglu": 2,
        "npu_fused_infer_attention_score": 2,
    }


@pytest.mark.parametrize(
    ("family", "flags", "cases"),
    [
        ("llama", {}, []),
        ("llama", {"dtype": "float32"}, ["attention in float32"]),
        ("llama", {"kv_cache_dtype": "fp8"}, ["attention over an FP8 cache"]),
        ("gpt_oss", {}, ["attention with sinks", "a gate other than plain SiLU"]),
        ("gemma2", {"dtype": "bfloat16"}, ["attention with a soft cap", "a gate other than"]),
        ("cohere2", {}, ["LayerNorm"]),
    ],
)
def test_each_fallback_is_logged_once_at_start_up(npu, tmp_path, caplog, family, flags, cases):
    engine = start(save(tiny_model(family), tmp_path), **flags)
    families, *lines = (line for line in caplog.messages if "falls back on plain PyTorch" in line)
    assert "moe, sampling" in families and len(lines) == len(cases)
    assert all(f"for {case}" in line for case, line in zip(cases, lines, strict=True))
    caplog.clear()
    run(engine, [random_prompt(9)], max_tokens=3)
    assert "falls back" not in caplog.text


def test_info_names_the_back_end_and_its_fallbacks(npu, capsys):
    cli.run(cli.parse(["info", "--device", "npu"]))
    out = capsys.readouterr().out
    assert "back end:        npu (PyTorch" in out and "moe, sampling" in out
    assert "attention with sinks (not npu_fused_infer_attention_score)\n" in out


@needs_stand_in
def test_check_passes_and_finds_a_faulty_op(npu, tmp_path, capsys, monkeypatch):
    flags = "--device=npu", "--dtype=bfloat16", "--max-num-seqs=2", "--max-model-len=40"
    command = cli.parse(["check", str(toy.babbler(tmp_path)), "--threads=1", *flags])
    cli.run(command)
    assert "passed" in capsys.readouterr().out
    monkeypatch.setattr(stand_in, "npu_swiglu", lambda x, dim: x.chunk(2, dim)[0])
    with pytest.raises(SystemExit):
        cli.run(command)


@needs_stand_in
def test_what_is_missing_is_named(npu, tmp_path, monkeypatch):
    folder = save(tiny_model("llama"), tmp_path / "model")
    monkeypatch.setattr(stand_in.npu, "is_bf16_supported", lambda: False)
    monkeypatch.setattr(stand_in.npu, "get_device_name", lambda device: "Ascend310P3")
    with pytest.raises(SettingsError, match="A2 series or later, not Ascend310P3"):
        start(folder)

    for name in [name for name in sys.modules if name.startswith("whimbrel.backends.npu")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(sys.modules, "torch_npu")
    with pytest.raises(SettingsError, match="needs the package torch_npu: pip install torch-npu"):
        start(folder)

    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open\\nmore')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SettingsError, match=r"loaded: libhccl.so: cannot open\. It needs .* CANN"):
        start(folder)

"""Whole models in `--quantization int4`, which is calibrated on a GPU as on a CPU."""

import threading
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers

from tests.distributed.test_shares import in_threads
from tests.support import trained
from tests.support.calibration import loss, take_calibrated, uneven
from tests.support.engine import assert_same_answers, open_engine, random_prompt, run
from tests.support.gpu import HALF, HAS_GPU, needs_gpu, on_gpu
from tests.support.rollouts import answer, fresh, open_llm
from tests.support.tiny import FAMILIES, HYBRID, save, tiny_model
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.ops import deferred

pytestmark = [pytest.mark.usefixtures("interpreter_as_gpu"), pytest.mark.slow]

INT4 = {"quantization": "int4", "weight_cache": False, "max_total_tokens": 4096, "max_num_seqs": 4}
CUDA = INT4 | {"device": "cuda", "dtype": HALF}
EXACT_CPU = INT4 | {"device": "cpu", "dtype": "float32", "threads": 1}
LAYERS = {} if HAS_GPU else {"num_hidden_layers": 1}
TWO_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}  # so that there are no near ties


def loss_of(folder, model, prompt=None, **flags):
    with closing(open_engine(folder, **flags)) as engine:
        return loss(engine, model, prompt)


@needs_gpu
def test_trained_layers_have_the_cpus_quality(record_property):
    folder, text = trained.published()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours, cpus, plain = (
        loss_of(folder, model, text[:2000], **flags, max_model_len=2048)
        for flags in (CUDA, EXACT_CPU, CUDA | {"calibrate": False})
    )
    record_property("calibrated, on a CPU, and plain", f"{ours:.4f}, {cpus:.4f}, {plain:.4f}")
    assert ours < 1.3 * cpus and ours < 0.65 * plain


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("mixtral", {}),
        ("mixtral", {"cpu_experts": True}),
        on_gpu("qwen2", {}),
        on_gpu("qwen2", {"deterministic": True}),
        on_gpu("qwen2", {"tp": 2}),
        on_gpu("mixtral", {"tp": 2, "cpu_experts": True}),
        on_gpu("mixtral", {"tp": 2, "dp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_it_loses_as_little_as_on_a_cpu(tmp_path, family, flags):
    sizes = LAYERS | (TWO_EXPERTS if family == "mixtral" else {})
    folder = save(model := uneven(family, intermediate_size=256, **sizes), tmp_path)
    layout = {name: value for name, value in flags.items() if name in ("tp", "dp", "ep")}
    ours = loss_of(folder, model, **CUDA | {"dtype": "float16"}, **flags)
    assert ours < 1.5 * loss_of(folder, model, **EXACT_CPU, **layout)
    assert ours < (0.9 if layout else 0.6) * loss_of(folder, model, **EXACT_CPU, calibrate=False)


@pytest.mark.skipif(HAS_GPU, reason="there, ranks are processes")
def test_ranks_that_are_threads(tmp_path, monkeypatch):
    lock, launch = threading.Lock(), Gpu._run

    def launch_alone(*arguments, **options):  # the interpreter has one grid for all threads
        with lock:
            launch(*arguments, **options)

    monkeypatch.setattr(Gpu, "_run", launch_alone)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    folder = save(model := uneven("qwen2", intermediate_size=256, **LAYERS), tmp_path)
    ours, cpus = (
        in_threads(folder, 2, lambda engine: loss(engine, model), **it) for it in (CUDA, EXACT_CPU)
    )
    assert ours == pytest.approx(cpus, rel=0.3)
    assert max(ours) < 0.9 * loss_of(folder, model, **EXACT_CPU, calibrate=False)


@pytest.mark.parametrize("family", [on_gpu(it) for it in FAMILIES])
def test_the_sample_reaches_every_matrix(tmp_path, family):
    with patch.object(deferred, "_no_inputs", side_effect=AssertionError):
        engine = open_engine(save(tiny_model(family), tmp_path), **CUDA | {"dtype": "float32"})
    assert engine.ops.linear.deferred.needs_sample
    (scored,) = run(engine, [random_prompt(9)], max_tokens=2, logprobs=0, ignore_eos=True)
    assert np.isfinite([row.logprob for row in scored.logprobs]).all()


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen2", {}), ("mixtral", {"cpu_experts": True}), on_gpu(HYBRID, {})],
    ids=str,
)
def test_the_second_launch_takes_the_same_bits_from_the_cache(tmp_path, monkeypatch, family, flags):
    monkeypatch.setenv("WHIMBREL_WEIGHT_CACHE", str(tmp_path / "cache"))
    folder = save(tiny_model(family, **LAYERS), tmp_path / "model")

    def launch(**more):
        engine = open_engine(folder, **CUDA | {"weight_cache": True} | flags | more)
        answers = run(engine, [random_prompt(5)], max_tokens=2, seed=0, logprobs=1)
        return answers, bool(engine.ops.mapped_bytes)

    expected, was_cached = launch()
    assert not was_cached and launch(max_num_seqs=2) == (expected, True)
    assert not launch(deterministic=True)[1]  # whose sample has other bits
    assert launch(calibrate=False)[0] != expected
    assert len(list((tmp_path / "cache").iterdir())) == 2


@pytest.mark.parametrize(
    ("family", "flags"),
    [("mixtral", {"cpu_experts": True}), on_gpu("qwen2", {}), on_gpu("mixtral", {})],
    ids=str,
)
def test_an_update_of_one_tensor_and_sleep(tmp_path, family, flags):
    model, name = tiny_model(family, **LAYERS), "model.layers.0.self_attn.v_proj.weight"
    flags = CUDA | flags
    with open_llm(save(model, tmp_path / "old"), **flags) as llm:
        answer(llm, 2)  # which records a step
        (tensor := model.state_dict()[name])[:, ::3] *= 2
        llm.update_weights({name: tensor.to("cuda" if HAS_GPU else "cpu")})
        expected = fresh(save(model, tmp_path / "new"), 2, **flags)
        assert answer(llm, 2) == expected
        llm.sleep(1)
        llm.wake_up()
        assert answer(llm, 2) == expected


def test_a_draft_changes_no_answer(tmp_path):
    save(tiny_model("llama", **LAYERS), tmp_path)
    draft = {"speculative": tmp_path, "speculative_adaptive": False, "speculative_steps": 2}
    engines = [open_engine(tmp_path, **CUDA | {"dtype": "float32"}, **it) for it in (draft, {})]
    params = {"max_tokens": 6, "temperature": 0, "logprobs": 0}
    assert_same_answers(*(run(engine, [random_prompt(6)], **params) for engine in engines))
    assert engines[0].load().verified


def test_adapters_match_peft_on_the_rounded_weights(tmp_path):
    pytest.importorskip("peft")
    from tests.support import adapters

    model, flags = tiny_model("llama", **LAYERS), CUDA | {"dtype": "float32", "enable_lora": True}
    with open_llm(save(model, tmp_path / "base"), **flags) as llm:
        take_calibrated(model, llm._engine.ops)
        request, tuned = adapters.adapted(model, tmp_path / "adapter")
        adapters.assert_matches_peft(adapters.answer(llm, [request, None]), [tuned, model])

"""`--quantization int4` on a CPU, which is calibrated on a built-in sample."""

import copy
import itertools
import logging
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.distributed.test_shares import in_threads
from tests.support import pooling, quantized
from tests.support.adapters import adapted, assert_matches_peft
from tests.support.adapters import answer as answer_with
from tests.support.calibration import loss, uneven
from tests.support.engine import open_engine, random_prompt, run
from tests.support.gguf_file import gguf_checkpoint
from tests.support.rollouts import answer, fresh, open_llm
from tests.support.tiny import FAMILIES, save, tiny_model
from tests.support.vision import SCORED, asking, picture
from whimbrel import LLM
from whimbrel.core.errors import CheckpointError, EngineStopped
from whimbrel.loader import rounding
from whimbrel.ops import deferred

INT4 = {"quantization": "int4", "weight_cache": False}
EXACT = INT4 | {"device": "cpu", "dtype": "float32", "threads": 1}
QUICK = ["granitemoe", "qwen3_next"]
Q, UP = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    "family", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in FAMILIES]
)
def test_the_sample_reaches_every_matrix(tmp_path, family):
    with patch.object(deferred, "_no_inputs", side_effect=AssertionError):
        engine = open_engine(save(tiny_model(family), tmp_path), **EXACT)
    assert engine.ops.packer.deferred.needs_sample
    (scored,) = run(engine, [random_prompt(9)], max_tokens=2, logprobs=0, ignore_eos=True)
    assert np.isfinite([row.logprob for row in scored.logprobs]).all()


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen2", {}),
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 2}),  # no near ties
    ],
)
def test_it_loses_less_than_plain_rounding_on_any_ranks(tmp_path, family, sizes):
    model = uneven(family, intermediate_size=256, **sizes)
    folder = save(model, tmp_path)
    plain = loss(open_engine(folder, **EXACT, calibrate=False), model)
    assert loss(open_engine(folder, **EXACT), model) < 0.6 * plain
    for each in in_threads(folder, 2, lambda engine: loss(engine, model), **INT4):
        assert each < 0.9 * plain  # a shard of attention's output is narrower than a block


@pytest.mark.slow
def test_replicas_and_expert_groups(tmp_path):
    model = uneven("mixtral", num_local_experts=2, num_experts_per_tok=2)
    folder = save(model, tmp_path)
    plain = loss(open_engine(folder, **EXACT, calibrate=False), model)
    engine = open_engine(folder, **EXACT, tp=2, dp=2, ep=2, two_batch_overlap=True)
    try:
        assert loss(engine, model) < 0.6 * plain
    finally:
        engine.close()


@pytest.mark.slow
@pytest.mark.parametrize("family", pooling.FAMILIES)
def test_models_that_embed(tmp_path, family):
    pooling.write_embedder(tmp_path, family)

    def vectors(**flags):
        with LLM(tmp_path, **EXACT | flags) as llm:
            return pooling.embed(llm, pooling.texts(20, 90))

    exact = vectors(quantization=None)
    with patch.object(deferred, "_no_inputs", side_effect=AssertionError):
        ours, plain = (np.square(vectors(calibrate=it) - exact).sum() for it in (True, False))
    assert ours != plain and ours < 1.5 * plain


@pytest.mark.slow
def test_a_tower_beside_a_calibrated_model(vision):
    def look(**flags):
        with vision("qwen3_vl").open(quantization="int4", **flags) as llm:
            (result,) = llm.chat(asking("What is", picture(40, 30)), SCORED, use_tqdm=False)
            return result.outputs[0].logprobs, bool(llm._engine.ops.mapped_bytes)

    expected, _ = look()
    assert look() == (expected, True)


@pytest.mark.slow
def test_floats_that_are_merged_or_permuted_as_they_are_read(tmp_path):
    path, model = gguf_checkpoint(tmp_path, {".*": "F32"})
    assert fresh(path, **INT4) == fresh(save(model, tmp_path / "base"), **INT4)
    _, tuned = adapted(model, tmp_path / "base")
    assert loss(open_engine(tmp_path / "base", **EXACT), tuned) < 0.2 * loss(
        open_engine(path, **EXACT), tuned
    )


def test_no_sample_runs_where_only_the_head_is_rounded(tmp_path):
    folder, _ = quantized.quantized_checkpoint(tmp_path, quantized.awq())
    with patch.object(rounding, "run_sample") as run_sample:
        assert fresh(folder, **INT4) == fresh(folder, **INT4 | {"quantization": "int8"})
    run_sample.assert_not_called()


def test_no_flag_of_batching_changes_the_bits(tmp_path):
    folder = save(tiny_model("granitemoe"), tmp_path)
    others = {"threads": 3, "max_model_len": 80, "max_num_batched_tokens": 16, "max_num_seqs": 2}
    assert fresh(folder, **INT4) == fresh(folder, **INT4 | others, speculative="ngram")


def test_adapters_match_peft_on_the_rounded_weights(tmp_path):
    model = tiny_model("qwen2")
    flags = EXACT | {"enable_lora": True}
    with open_llm(save(model, tmp_path / "base"), **flags) as llm:
        ops = llm._engine.ops
        packed = (it.matrix for it in ops.packer.deferred.targets)

        def read_next(*modules):
            """Give `modules` the values that the next matrix multiplies by."""
            matrix = next(packed)
            outputs = ops.linear.linear(
                np.eye(matrix.columns + 1, matrix.columns, dtype="f"), matrix
            )
            values = torch.from_numpy((outputs[:-1] - outputs[-1]).T.copy())
            sizes = [len(it.weight) for it in modules]
            for module, rows in zip(modules, values.split(sizes), strict=True):
                assert 0 < (rows - module.weight).norm() < 0.2 * rows.norm()
                module.weight.data = rows

        read_next(model.model.embed_tokens)
        read_next(model.lm_head)
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            read_next(attention.q_proj, attention.k_proj, attention.v_proj)
            read_next(attention.o_proj)
            read_next(mlp.gate_proj, mlp.up_proj)
            read_next(mlp.down_proj)
        request, tuned = adapted(model, tmp_path / "adapter")
        assert_matches_peft(answer_with(llm, [request, None], prompt_logprobs=0), [tuned, model])


@pytest.mark.slow
@patch("whimbrel.ops.shelf._IN_MEMORY", 1)
def test_an_update_of_one_tensor_after_another(tmp_path):
    model = tiny_model("qwen2")
    with open_llm(save(model, tmp_path / "first"), **INT4) as llm:
        answer(llm)
        for step, name in enumerate([Q, "model.layers.0.input_layernorm.weight", UP, Q]):
            (tensor := model.state_dict()[name])[..., ::3] *= 2
            llm.update_weights({name: (given := tensor.clone())})
            given.zero_()
            assert answer(llm) == fresh(save(model, tmp_path / str(step)), **INT4)


@patch("whimbrel.frontend.changing._BATCH_BYTES", 2**15)
def test_an_update_once_the_loaded_files_are_gone(tmp_path):
    new = tiny_model("mixtral", 1)
    with open_llm(save(tiny_model("mixtral"), tmp_path / "old"), **INT4) as llm:
        shutil.rmtree(tmp_path / "old")
        with pytest.raises(CheckpointError, match="give every matrix"):
            llm.update_weights({Q: new.state_dict()[Q]})
        with pytest.raises(EngineStopped, match="stopped midway"):
            answer(llm)
        llm.update_weights(iter(new.state_dict().items()))
        assert answer(llm) == fresh(save(new, tmp_path / "new"), **INT4)


@pytest.mark.slow
def test_an_update_on_two_ranks(tmp_path):
    new, flags = tiny_model("qwen2", 1), INT4 | {"tp": 2}
    with open_llm(save(tiny_model("qwen2"), tmp_path / "old"), **flags) as llm:
        broken = copy.deepcopy(new.state_dict())
        broken[UP][-1, 0] = np.nan  # which only the last rank holds
        with pytest.raises(CheckpointError, match="infinite or NaN"):
            llm.update_weights(broken)
        llm.update_weights(new.state_dict())
        assert answer(llm) == fresh(save(new, tmp_path / "new"), **flags)


def test_slow_rounding_shows_progress(tmp_path, caplog):
    folder = save(tiny_model("qwen2"), tmp_path)
    with patch("whimbrel.core.progress.time") as clock, caplog.at_level(logging.INFO, "whimbrel"):
        clock.monotonic.side_effect = itertools.count(0, 10)
        open_engine(folder, **EXACT)
    shown = [int(it[:-1].split()[-1]) for it in caplog.messages if "rounding to int4" in it]
    assert shown == sorted(shown) and shown[0] < 50 and shown[-1] == 100

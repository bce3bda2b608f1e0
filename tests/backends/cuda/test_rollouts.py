"""New weights and sleep, with tensors on the GPU and steps recorded as graphs."""

import copy
from unittest.mock import patch

import pytest
import torch

from tests.support.gpu import HAS_GPU, needs_gpu
from tests.support.rollouts import answer, fresh, open_llm
from tests.support.tiny import save, tiny_model


@pytest.mark.usefixtures("interpreter_as_gpu")
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param(
            "qwen2",
            {"quantization": "int4", "logprobs_mode": "processed_logprobs"},
            marks=pytest.mark.slow,
        ),
        pytest.param("qwen2", {"quantization": "int4", "calibrate": False}, marks=needs_gpu),
        pytest.param("qwen2", {}, marks=needs_gpu),
        pytest.param("qwen2", {"quantization": "fp8", "kv_cache_dtype": "fp8"}, marks=needs_gpu),
        pytest.param("mixtral", {}, marks=needs_gpu),
        pytest.param("mixtral", {"cpu_experts": True}, marks=needs_gpu),
        pytest.param("qwen3_5_text", {}, marks=needs_gpu),
    ],
    ids=str,
)
def test_updates_and_sleep(tmp_path, family, flags):
    sizes, tokens = ({}, 4) if HAS_GPU else ({"num_hidden_layers": 1}, 1)
    models = [tiny_model(family, seed, **sizes) for seed in (0, 1)]
    old, new = (save(model, tmp_path / str(at)) for at, model in enumerate(models))
    flags = flags | {"device": "cuda", "max_total_tokens": 1024, "max_num_seqs": 4}
    flags["weight_cache"] = HAS_GPU  # a tensor on the host that NumPy has seen cannot be freed
    tensors = copy.deepcopy(models[1]).to("cuda" if HAS_GPU else "cpu").state_dict()
    ids, logprob = fresh(new, tokens, **flags)
    expected = ids, pytest.approx(logprob, abs=1e-3)
    with open_llm(old, **flags) as llm:
        if HAS_GPU:
            assert answer(llm) != expected
            ops = llm._engine.ops
            with patch.object(ops, "record", wraps=ops.record) as record:
                llm.update_weights(tensors)
                assert answer(llm) == expected
            assert not record.called or "kv_cache_dtype" in flags  # whose scales may change
            awake = torch.cuda.memory_allocated()
            llm.sleep(1)
            assert torch.cuda.memory_allocated() < awake
            llm.wake_up()
            assert answer(llm) == expected
        llm.sleep(2)
        llm.update_weights(iter(tensors.items()))
        llm.wake_up()
        assert answer(llm, tokens) == expected

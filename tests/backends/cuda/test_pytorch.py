"""Plain PyTorch on a GPU: as a back end, and as families that the CUDA back end falls back on."""

from argparse import Namespace
from functools import partial

import pytest

from tests.support.engine import assert_engine_matches, open_engine, random_prompt, run
from tests.support.gpu import HAS_GPU, needs_gpu, on_gpu, open_gpu
from tests.support.quantized import SCHEMES, quantized_checkpoint
from tests.support.tiny import oracle_logprobs, save, tiny_model
from whimbrel.backends.pytorch import TorchBackend
from whimbrel.backends.pytorch.arrays import torch_type
from whimbrel.backends.pytorch.context import TorchContext
from whimbrel.backends.pytorch.mla import TorchMla
from whimbrel.cli import info

# All but `linear`, so that Triton's kernels and PyTorch's ops take each other's results.
FALLBACKS = ["tensor", "norm", "activation", "attention", "mla", "indexer", "recurrent"]
FALLBACKS += ["hyper_connection", "moe", "sampling", "speculation"]
SMALL = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "max_total_tokens": 1024}
start = partial(open_engine, dtype="float32", **SMALL)


@needs_gpu
def test_torch_cuda(tmp_path):
    folder, oracle = quantized_checkpoint(tmp_path, SCHEMES["gptq-desc-act"], "qwen3_moe")
    assert_engine_matches(start(folder, device="torch:cuda"), partial(oracle_logprobs, oracle))


def test_the_cuda_back_end_has_no_fallbacks(half):
    assert half.fallbacks == []


@pytest.fixture
def with_fallbacks(monkeypatch):
    def open_with_fallbacks(settings, dtype, local_rank):
        ops, portable = open_gpu(dtype), TorchBackend(dtype, "cpu")
        context = TorchContext(ops.gpu.device, torch_type(dtype), ops.page_size, ops.host_callback)
        for name in FALLBACKS:
            family = type(getattr(portable, name))
            setattr(ops, name, TorchMla(context, ops.linear) if name == "mla" else family(context))
        return ops

    monkeypatch.setattr("whimbrel.loader.device._open_gpu", open_with_fallbacks)


@pytest.mark.parametrize("family", ["qwen3_moe", on_gpu("deepseek_v4")])
def test_a_fallback_is_logged_and_right(with_fallbacks, tmp_path, caplog, family):
    """On a GPU, decodes are replayed from CUDA graphs that hold PyTorch's ops."""
    model = tiny_model(family, **{} if HAS_GPU else {"num_hidden_layers": 1})
    engine = start(save(model, tmp_path), device="cuda")
    assert f"falls back on plain PyTorch for: {', '.join(FALLBACKS)}" in caplog.text
    assert_engine_matches(engine, partial(oracle_logprobs, model))


@needs_gpu
def test_speculation_with_fallbacks(with_fallbacks, tmp_path):
    save(tiny_model("llama"), tmp_path)
    flags = {"speculative": tmp_path, "speculative_topk": 2, "speculative_adaptive": False}
    prompts, params = [random_prompt(9), random_prompt(70)], {"max_tokens": 20, "temperature": 0}
    expected = run(start(tmp_path, device="reference"), prompts, **params)
    assert run(start(tmp_path, device="cuda", **flags), prompts, **params) == expected


def test_info_lists_fallbacks(with_fallbacks, monkeypatch, capsys):
    monkeypatch.setattr(info, "count_gpus", lambda: 1)
    info.run(Namespace(device="auto"))
    assert f"plain PyTorch runs {', '.join(FALLBACKS)} on the GPU" in capsys.readouterr().out

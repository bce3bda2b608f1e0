"""A server compiles its kernels before it says that it is ready."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from tests.backends.cuda import late_kernels
from tests.backends.cuda.sweep import H100
from tests.support.engine import open_engine, random_prompt, run
from tests.support.gpu import HALF, on_gpu
from tests.support.tiny import HYBRID, save, tiny_model
from whimbrel.backends.cuda import tuning
from whimbrel.backends.cuda.packing import Matrix
from whimbrel.core.errors import SettingsError
from whimbrel.runner.warm_up import ladder, warm_up


@pytest.mark.parametrize("fp8_inputs", [False, True])
@pytest.mark.parametrize("choose", [tuning.hopper_tile, tuning.unsplit_hopper_tile])
def test_it_meets_every_tile_of_hoppers_gemm(choose, fp8_inputs):
    """Those depend on a matrix's size, and the models of the other tests are too small."""
    warmed = {size - less for size in ladder(8192)[1:] for less in (0, 1)}
    for processors, rows, steps in product((78, 114, 132), range(512, 8200, 512), (8, 40, 56)):
        gpu, empty = replace(H100, processors=processors), partial(torch.empty, device="meta")
        weight = Matrix("fp8", 128 * steps, empty(1, rows, 32 * steps), 128, empty(1, steps, rows))
        tiles = {
            tokens: choose(gpu, weight, tokens, 2, fp8_inputs)._replace(splits=1)
            for tokens in {*warmed, *range(64, 2049, 64)}
        }
        assert {tiles[tokens] for tokens in warmed} == {*tiles.values()}, (processors, rows, steps)


@pytest.mark.parametrize(
    ("family", "device", "flags"),
    [
        (HYBRID, "cpu", {"max_num_seqs": 3, "enable_lora": True}),
        ("gemma2", "cpu", {"max_num_seqs": 1, "max_num_batched_tokens": 1}),
        ("deepseek_v4", "cpu", {"max_num_batched_tokens": 70, "max_model_len": 50}),
        (HYBRID, "cpu", {"speculative": "itself", "max_num_seqs": 2, "max_model_len": 200}),
        ("llama", "cpu", {"speculative": "eagle3", "speculative_topk": 2, "max_model_len": 70}),
        ("llama", "cpu", {"speculative": "ngram", "max_num_seqs": 1, "max_num_batched_tokens": 3}),
        *(on_gpu("llama", "cuda", {"speculative": kind}) for kind in ("eagle3", "dflash")),
        *(on_gpu(name, "cuda", {}) for name in ("qwen3_moe", HYBRID, "deepseek_v32", "gpt_oss")),
        on_gpu("llama", "cuda", {"quantization": "int4", "enable_lora": True}),
    ],
    ids=str,
)
def test_it_leaves_no_trace(tmp_path, monkeypatch, family, device, flags):
    flags = late_kernels.save_with_draft(family, {}, flags, tmp_path)
    flags = {"device": device, "dtype": HALF, "max_total_tokens": 8192, **flags}
    warm, cold = open_engine(tmp_path, **flags), open_engine(tmp_path, **flags)
    monkeypatch.setattr(warm.ops, "compiles_kernels", True)
    warm.warm_up()
    assert warm.load() == cold.load()
    prompts = [[0] * 40, random_prompt(9)]
    params = {"max_tokens": 5, "seed": 1, "logprobs": 1, "repetition_penalty": 1.3}
    assert run(warm, prompts, **params) == run(cold, prompts, **params)
    assert warm.load() == cold.load()


def test_a_step_that_finds_no_memory(tmp_path, monkeypatch, caplog):
    start = partial(open_engine, save(tiny_model("llama"), tmp_path), device="cpu", max_num_seqs=4)
    engine, expected = start(), run(start(), [[1, 2]], seed=0)
    embed = engine.ops.linear.embed

    def embed_few(tokens, *rest):
        if len(tokens) > 100:
            raise MemoryError
        return embed(tokens, *rest)

    monkeypatch.setattr(engine.ops.linear, "embed", embed_few)
    warm_up(engine._runner, None, is_alone=True)
    assert "too little memory for a step of 127 tokens: lower max_total_tokens" in caplog.text
    with pytest.raises(SettingsError, match="for a step of 128 tokens"):
        warm_up(engine._runner, None, is_alone=False)
    assert run(engine, [[1, 2]], seed=0) == expected

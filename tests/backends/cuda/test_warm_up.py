"""A server compiles its kernels before it says that it is ready."""

from functools import partial

import pytest

from tests.backends.cuda import late_kernels
from tests.support.engine import open_engine, random_prompt, run
from tests.support.gpu import HALF, on_gpu
from tests.support.tiny import HYBRID, save, tiny_model
from whimbrel.core.errors import SettingsError
from whimbrel.runner.warm_up import warm_up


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

"""Whole models through FlashInfer, in recorded steps, against transformers."""

from functools import partial

import numpy as np
import pytest

from tests.backends.cuda.test_models import SMALL
from tests.support.drafts import RandomBlockHead, first_draft_tokens, random_head
from tests.support.engine import (
    assert_engine_matches,
    assert_matches,
    open_engine,
    random_prompt,
    run,
)
from tests.support.gpu import HAS_GPU, HostOnlyBackend, on_gpu
from tests.support.tiny import oracle_logprobs, rounded, save, tiny_model
from whimbrel.backends.cuda.attention import paged
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.mla import latent_attention
from whimbrel.core.errors import SettingsError

pytestmark = pytest.mark.usefixtures("interpreter_as_gpu")

NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 2}
TREE = {"speculative_steps": 3, "speculative_topk": 2, "speculative_tokens": 7}
TOLERANCE = 0.1  # plain PyTorch in float16 is off by up to 0.06


@pytest.fixture(autouse=True)
def our_kernels_never_attend(monkeypatch):
    for module, names in (
        (paged, ("decode", "prefill")),
        (latent_attention, ("absorbed", "expanded")),
    ):
        for name in names:
            monkeypatch.delattr(module, name)


def tiny(family, **sizes):
    own = LATENT | {"num_key_value_heads": 2} if "deepseek" in family else {"head_dim": 64}
    return rounded(tiny_model(family, **NARROW | own | sizes), "float16")


def open_flash(folder, **flags):
    flags |= {"speculative_adaptive": False} if "speculative" in flags else {}
    return open_engine(
        folder, device="cuda", dtype="float16", attention_backend="flashinfer", **SMALL, **flags
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gemma2", {}),  # a window and a soft cap
        on_gpu("deepseek_v3", {}),
        on_gpu("llama", {"head_dim": 128}),
        on_gpu("gpt_oss", {"num_local_experts": 2}),  # all are chosen, so rounding swaps none
        on_gpu("cohere2", {}),
    ],
    ids=str,
)
def test_family(tmp_path, family, sizes):
    model = tiny(family, **sizes)
    oracle, lengths = partial(oracle_logprobs, model), (300, 9) if HAS_GPU else (65,)
    assert_engine_matches(open_flash(save(model, tmp_path)), oracle, lengths, TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3", on_gpu("llama")])
def test_a_model_drafts_trees_for_itself(tmp_path, family):
    model = tiny(family, **{"sliding_window": 4} if family == "gemma2" else {})
    engine = open_flash(save(model, tmp_path), speculative=tmp_path, **TREE)
    prompts = [random_prompt(5 + 28 * i, i) for i in range(3 if HAS_GPU else 1)]
    params = {"max_tokens": 60 if HAS_GPU else 8, "temperature": 0, "logprobs": 2}
    for prompt, answer in zip(prompts, run(engine, prompts, **params), strict=True):
        assert_matches(prompt, answer, oracle_logprobs(model, prompt + answer.tokens), TOLERANCE)
    assert engine.load().accept_length > 1.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head(tmp_path, kind):
    target = tiny("llama", num_hidden_layers=3)
    head = RandomBlockHead(target, head_dim=64) if kind == "dflash" else random_head(target, kind)
    flags = {"speculative_topk": 1, "speculative_steps": 3}
    engine = open_flash(save(target, tmp_path), speculative=head.save(tmp_path / "head"), **flags)
    prompt = random_prompt(6)
    (answer,) = run(engine, [prompt], max_tokens=4, temperature=0)
    assert first_draft_tokens(engine) == head.draft_tokens(prompt + answer.tokens[:-1], 3)


@pytest.mark.slow
def test_an_fp8_cache(tmp_path):
    save(tiny("gemma2"), tmp_path)
    reference = open_engine(tmp_path, device="reference", dtype="float16", kv_cache_dtype="fp8")
    ours, theirs = (
        run(
            engine, [random_prompt(25)], max_tokens=4, prompt_logprobs=0, logprobs=0, temperature=0
        )[0]
        for engine in (open_flash(tmp_path, kv_cache_dtype="fp8"), reference)
    )
    for name in "prompt_logprobs", "logprobs":
        pairs = zip(getattr(ours, name), getattr(theirs, name), strict=True)
        assert np.median([abs(a.logprob - b.logprob) for a, b in pairs]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("llama", "heads of size 16"),
        ("llama4_text", "chunked attention"),
        ("deepseek_v32", "sparse attention"),
        ("deepseek_v4", "compressed keys"),
    ],
)
def test_a_model_that_flashinfer_cannot_run_is_refused_at_the_start(
    tmp_path, monkeypatch, family, named
):
    if not HAS_GPU:  # as a GPU's back end does
        monkeypatch.setattr(HostOnlyBackend, "cache_memory", lambda _, step: step())
        monkeypatch.setattr(Gpu, "_run", lambda *_, **__: None)
    with pytest.raises(SettingsError, match=named):
        open_flash(save(tiny_model(family), tmp_path))

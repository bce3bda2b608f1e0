"""Whole models on `torch:DEVICE`, against transformers and the reference back end."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from tests.backends.pytorch.watching import Graph
from tests.support import trained
from tests.support.drafts import first_draft_tokens, random_head
from tests.support.engine import (
    assert_engine_matches,
    assert_matches,
    assert_same_answers,
    open_engine,
    random_prompt,
    run,
)
from tests.support.gguf_file import gguf_checkpoint
from tests.support.quantized import SCHEMES, quantized_checkpoint
from tests.support.tiny import FAMILIES, oracle_logprobs, randomized, rounded, save, tiny_model
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams

SMALL = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "max_total_tokens": 1024}


@pytest.fixture
def start(device):
    return partial(open_engine, device=f"torch:{device}", dtype="float32", **SMALL)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", *FAMILIES])
def test_family(start, tmp_path, family):
    model = tiny_model(family)
    assert_engine_matches(start(save(model, tmp_path)), partial(oracle_logprobs, model))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.25), ("float16", 0.03)])
def test_sixteen_bits(start, tmp_path, dtype, tolerance):
    model = rounded(tiny_model("llama"), dtype)
    engine = start(save(model, tmp_path), dtype=dtype)
    assert_engine_matches(engine, partial(oracle_logprobs, model), tolerance=tolerance)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *((name, "llama") for name in SCHEMES),
        *((name, "qwen3_moe") for name in ("gptq-desc-act", "compressed-mxfp4")),
    ],
)
def test_checkpoint_format(start, tmp_path, name, family):
    folder, oracle = quantized_checkpoint(tmp_path, SCHEMES[name], family)
    assert_engine_matches(start(folder), partial(oracle_logprobs, oracle))


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_gguf(start, tmp_path, kind):
    path, oracle = gguf_checkpoint(tmp_path, kind)
    assert_engine_matches(start(path), partial(oracle_logprobs, oracle))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gpt_oss", {"kv_cache_dtype": "fp8"}),
        ("deepseek_v32", {"kv_cache_dtype": "fp8", "indexer_dtype": "fp8"}),
        ("deepseek_v4", {"kv_cache_dtype": "fp8", "indexer_dtype": "mxfp4"}),
        ("qwen3_moe", {"quantization": "int4"}),
    ],
    ids=str,
)
def test_rounding_as_the_reference_does(start, tmp_path, family, flags):
    """By the median, since the last bit of a sum can tip the rounding of a cached value."""
    save(tiny_model(family), tmp_path)

    def logprobs(**flags):
        engine, prompt = start(tmp_path, **flags), random_prompt(100)
        (answer,) = run(engine, [prompt], max_tokens=1, prompt_logprobs=0)
        return np.array([each.logprob for each in answer.prompt_logprobs])

    ours, effect = logprobs(**flags), np.median(abs(logprobs(**flags) - logprobs()))
    assert np.median(abs(ours - logprobs(device="reference", **flags))) < effect / 5


@pytest.mark.parametrize(
    ("family", "topk"), [("llama", 1), ("llama", 3), ("gemma3_text", 2), ("deepseek_v32", 2)]
)
@pytest.mark.parametrize("params", [{"temperature": 0}, {"top_k": 3, "seed": 1}], ids=str)
def test_speculation_changes_no_answer(start, tmp_path, family, topk, params):
    save(tiny_model(family), tmp_path)
    flags = {"speculative_steps": 3, "speculative_topk": topk, "speculative_adaptive": False}
    engine = start(tmp_path, speculative=tmp_path, **flags)
    prompts = [random_prompt(5 + 20 * i, i) for i in range(3)]
    params = params | {"max_tokens": 20, "logprobs": 0}
    expected = run(start(tmp_path, device="reference"), prompts, **params)
    assert_same_answers(run(engine, prompts, **params), expected)
    assert engine.load().accept_length > 1.1


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head(start, tmp_path, kind):
    head = random_head(target := tiny_model("llama", num_hidden_layers=3), kind)
    flags = {"speculative_topk": 1, "speculative_steps": 3, "speculative_adaptive": False}
    engine = start(save(target, tmp_path), speculative=head.save(tmp_path / "head"), **flags)
    (answer,) = run(engine, [prompt := random_prompt(70)], max_tokens=9, temperature=0)
    assert first_draft_tokens(engine) == head.draft_tokens(prompt + answer.tokens[:-1], 3)


def test_nan_fails_only_its_own_request(start, tmp_path):
    model = tiny_model("qwen3_moe")
    model.model.embed_tokens.weight.data[7, 0] = torch.nan
    engine = start(save(model, tmp_path))
    params = {"max_tokens": 5, "seed": 0, "top_p": 0.9, "logit_bias": {7: -100}}
    bad, good = run(engine, [[40, 41, 7], [40, 41, 8]], **params)
    assert (bad.finish_reason, bad.tokens, good.finish_reason) == ("error", [], "length")
    assert run(engine, [[40, 41, 8]], **params)[0].tokens == good.tokens


@pytest.mark.parametrize("replayed", [False, True])
def test_whisper(start, tmp_path, monkeypatch, device, replayed):
    """Replayed, three requests are padded with one that has no keys to cross-attend to."""
    if replayed and device == "cpu":
        Graph.install(monkeypatch)
    sizes = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 64)]
    }
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        vocab_size=203, d_model=64, max_source_positions=100, **sizes, **ids
    )
    model = randomized(transformers.WhisperForConditionalGeneration(config))
    engine = start(save(model, tmp_path))
    sources, prompt = torch.randn(3, 200, 80) / 10, random_prompt(4)
    for id, source in enumerate(sources):
        params = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
        engine.add(Request(id, prompt, params, str(id), source.numpy().tobytes()))
    answers = [list(prompt) for _ in sources]
    while engine.busy:
        for update in engine.step():
            answers[update.request_id] += update.tokens
    logits = model(sources.mT, decoder_input_ids=torch.tensor(answers)).logits
    assert logits[:, 3:-1].argmax(-1).tolist() == [answer[4:] for answer in answers]


@pytest.mark.slow
def test_a_published_model(start):
    folder, tokens = trained.published()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = [tokens[:70], tokens[500:509]]
    answers = run(
        start(folder), prompts, max_tokens=8, temperature=0, prompt_logprobs=2, logprobs=2
    )
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_matches(prompt, answer, oracle_logprobs(model, prompt + answer.tokens))

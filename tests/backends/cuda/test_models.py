"""Whole models against transformers, and replay against eager."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from tests.support.drafts import first_draft_tokens, random_head
from tests.support.engine import (
    assert_engine_matches,
    assert_same_answers,
    open_engine,
    random_prompt,
    run,
)
from tests.support.gpu import HALF, HAS_GPU, needs_gpu, on_gpu
from tests.support.quantized import SCHEMES, quantized_checkpoint
from tests.support.tiny import (
    DERIVED_FAMILIES,
    FAMILIES,
    HYBRID,
    oracle_logprobs,
    randomized,
    rounded,
    save,
    tiny_model,
)
from whimbrel.backends.cuda import CudaBackend
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.linear.ops import CudaLinear
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import SettingsError
from whimbrel.core.request import Request, TokenMask
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.loader.device import open_backend
from whimbrel.ops.norm import Norm

SMALL = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "max_total_tokens": 1024}


pytestmark = pytest.mark.usefixtures("interpreter_as_gpu")


def check(oracle, folder, dtype="float32", tolerance=1e-3, **flags):
    engine = open_engine(folder, device="cuda", dtype=dtype, **SMALL | flags)
    lengths = (300, 9) if HAS_GPU else (65,)
    assert_engine_matches(engine, partial(oracle_logprobs, oracle), lengths, tolerance)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("qwen3", {"num_hidden_layers": 1, "intermediate_size": 32, "num_key_value_heads": 1}),
        on_gpu("llama", {"attention_bias": True, "mlp_bias": True}),
        on_gpu("llama", {"hidden_size": 72, "intermediate_size": 50, "head_dim": 18}),
        on_gpu("qwen2", {"tie_word_embeddings": True}),
        on_gpu("nemotron_h", {"moe_latent_size": 32}),
        *(on_gpu(family, {}) for family in FAMILIES if family not in DERIVED_FAMILIES),
    ],
    ids=str,
)
def test_family(tmp_path, model_type, overrides):
    model = tiny_model(model_type, **overrides)
    check(model, save(model, tmp_path))


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.25), ("float16", 0.03)])
def test_sixteen_bits(tmp_path, dtype, tolerance):
    model = rounded(tiny_model("llama", head_dim=128), dtype)
    check(model, save(model, tmp_path), dtype, tolerance)


@pytest.mark.parametrize(("family", "dtype"), [("gemma3_text", "bfloat16"), ("llama", "float16")])
def test_a_float16_checkpoint_keeps_its_type_unless_it_would_overflow(tmp_path, family, dtype):
    checkpoint = open_checkpoint(str(save(tiny_model(family).half(), tmp_path)))
    assert open_backend(EngineSettings(device="cuda"), checkpoint).dtype.name == dtype
    assert open_backend(EngineSettings(device="cpu"), checkpoint).dtype.name == "float16"


@needs_gpu
@pytest.mark.parametrize("family", [HYBRID, "lfm2", "granitemoehybrid"])
def test_a_hybrid_in_sixteen_bits(tmp_path, family):
    """Prompts then run the chunked kernels. No experts, which rounding could swap."""
    sizes = {"num_local_experts": 0} if family == "granitemoehybrid" else {}
    model = rounded(tiny_model(family, **sizes), "float16")
    check(model, save(model, tmp_path), "float16", 0.06, max_num_batched_tokens=160)


def test_float16_is_refused_for_gemma_3(tmp_path):
    with pytest.raises(SettingsError, match="pass float16's range"):
        open_engine(save(tiny_model("gemma3_text"), tmp_path), device="cuda", dtype="float16")


@needs_gpu
@pytest.mark.parametrize(
    "flags", [{}, {"kv_cache_dtype": "fp8"}, {"speculative": "ngram"}], ids=str
)
def test_nan_fails_only_its_own_request(tmp_path, flags):
    """The next step is in flight by the time that the host sees it."""
    model = tiny_model("llama")
    model.model.embed_tokens.weight.data[7, 0] = torch.nan
    engine = open_engine(save(model, tmp_path), device="cuda", dtype=HALF, **SMALL, **flags)
    params = {"max_tokens": 5, "temperature": 0, "logprobs": 1, "logit_bias": {7: -100}}
    bad, good = run(engine, [[40, 41, 7], [40, 41, 8]], **params)
    assert (bad.finish_reason, bad.tokens, good.finish_reason) == ("error", [], "length")
    assert run(engine, [[40, 41, 8]], **params)[0].tokens == good.tokens
    assert engine.load().pages_in_use == 0


@needs_gpu
@pytest.mark.parametrize("name", SCHEMES)
def test_format(tmp_path, name):
    folder, oracle = quantized_checkpoint(tmp_path, SCHEMES[name])
    check(oracle, folder, "float16", 0.04, max_num_batched_tokens=32)  # more would round to FP8


@needs_gpu
@pytest.mark.parametrize("name", ["awq", "gptq-desc-act", "fp8-block", "compressed-mxfp4"])
def test_format_of_experts(tmp_path, name):
    folder, oracle = quantized_checkpoint(tmp_path, SCHEMES[name], "qwen3_moe")
    check(oracle, folder)  # in float32, since rounding may swap a token's experts


@needs_gpu
@pytest.mark.parametrize(
    ("model_type", "speculates"),
    [
        *((name, False) for name in ("llama", "qwen3_moe", "deepseek_v32", "gemma3_text", HYBRID)),
        (HYBRID, True),
    ],
)
def test_replay_equals_eager_amid_nan(tmp_path, monkeypatch, model_type, speculates):
    """A large batch, then small padded ones. All fresh memory, pages included, holds NaN."""
    save(tiny_model(model_type, head_dim=8 if "deepseek" in model_type else 64), tmp_path)
    empty = Gpu.empty

    def poisoned(gpu, *shape, **options):
        tensor = empty(gpu, *shape, **options)
        return tensor.fill_(np.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)

    def answers():
        flags = {"speculative": tmp_path, "speculative_adaptive": False} if speculates else {}
        engine = open_engine(tmp_path, device="cuda", dtype=HALF, max_total_tokens=8192, **flags)
        params = {"max_tokens": 9, "seed": 0, "top_p": 0.9, "logprobs": 2}
        return [
            run(engine, [random_prompt(50 + 3 * i, i) for i in range(count)], **params)
            for count in (40, 3, 37, 1)
        ]

    with monkeypatch.context() as patch:
        patch.setattr(Gpu, "empty", poisoned)
        amid_nan = answers()
    replayed = answers()
    monkeypatch.setattr(CudaBackend, "record", lambda _, step: step)
    assert amid_nan == replayed == answers()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "draft"),
    [
        ("llama", "tree"),
        *(
            on_gpu(*each)
            for each in [("gemma3_text", "tree"), ("deepseek_v32", "tree"), ("llama", "ngram")]
        ),
    ],
)
def test_speculation(tmp_path, family, draft):
    sizes = (
        {}
        if HAS_GPU
        else {"num_hidden_layers": 1, "intermediate_size": 32, "num_key_value_heads": 1}
    )
    save(tiny_model(family, **sizes), tmp_path)
    flags = {"speculative": "ngram"}
    if draft == "tree":
        flags = {
            "speculative": tmp_path,
            "speculative_steps": 3,
            "speculative_topk": 2,
            "speculative_tokens": 7,
        }
    engine = open_engine(
        tmp_path, device="cuda", dtype="float32", speculative_adaptive=False, **flags, **SMALL
    )
    prompts = [random_prompt(5 + 20 * i, i) for i in range(3 if HAS_GPU else 1)]
    params, followed = {"max_tokens": 60 if HAS_GPU else 8, "temperature": 0}, []
    start = engine._speculator._pending.start
    engine._speculator._pending.start = lambda it: (start(it), it.slack and followed.append(it))
    assert run(engine, prompts, **params) == run(
        open_engine(tmp_path, device="reference"), prompts, **params
    )
    assert engine.load().accept_length > (1.5 if draft == "tree" else 1)
    assert bool(followed) == (draft == "tree")  # cycles that were queued behind another


@pytest.mark.slow
@pytest.mark.parametrize("constrained", [False, on_gpu(True)])
def test_a_hybrid_speculates_over_a_page_border_and_resumes_there(tmp_path, constrained):
    """With a constraint, accepted rows are stored eagerly, from inputs that a graph has left."""
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = tiny_model(HYBRID, **({} if HAS_GPU else heads | layers | {"intermediate_size": 32}))
    save(model, tmp_path)
    model.lm_head.weight.data[::2] = 0  # so that the draft errs at times
    flags = {"speculative": save(model, tmp_path / "draft"), "speculative_steps": 2}
    engine = open_engine(
        tmp_path, device="cuda", dtype="float32", speculative_adaptive=False, **flags, **SMALL
    )
    reference = open_engine(tmp_path, device="reference")
    prompts = [random_prompt(61 - i, i) for i in range(3 if HAS_GPU else 1)]
    params = {
        "temperature": 0,
        "logprobs": 0,
        "masks": (TokenMask([7], only=False),) * constrained,
    }
    for hit, count in (0, 40 if HAS_GPU else 7), (64, 2):
        answers = run(engine, prompts, max_tokens=count, **params)
        assert_same_answers(answers, run(reference, prompts, max_tokens=count, **params))
        assert {answer.cached_tokens for answer in answers} == {hit}
        prompts = [own + answer.tokens for own, answer in zip(prompts, answers, strict=True)]
    assert 1 < engine.load().accept_length < 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", [on_gpu("eagle3"), "dflash"])
def test_a_head(tmp_path, kind):
    sizes = {} if HAS_GPU else {"intermediate_size": 32, "num_key_value_heads": 1}
    head = random_head(target := tiny_model("llama", num_hidden_layers=3, **sizes), kind)
    flags = {
        "speculative": head.save(tmp_path / "head"),
        "speculative_topk": 1,
        "speculative_steps": 3,
        "dtype": "float32",
    }
    engine = open_engine(
        save(target, tmp_path), device="cuda", speculative_adaptive=False, **flags, **SMALL
    )
    prompt, count = (random_prompt(70), 9) if HAS_GPU else (random_prompt(6), 4)
    (answer,) = run(engine, [prompt], max_tokens=count, temperature=0)
    assert first_draft_tokens(engine) == head.draft_tokens(prompt + answer.tokens[:-1], 3)


@pytest.mark.parametrize("kind", ["eagle3", on_gpu("dflash")])
def test_a_head_is_rounded_and_the_model_is_not(tmp_path, monkeypatch, kind):
    head = random_head(target := tiny_model("llama", num_hidden_layers=3), kind)
    formats, pack = [], CudaLinear.pack

    def noting(*arguments, **options):
        formats.append((matrix := pack(*arguments, **options)).format)
        return matrix

    monkeypatch.setattr(CudaLinear, "pack", noting)
    flags = {"device": "cuda", "dtype": HALF, "speculative_adaptive": False, **SMALL}
    open_engine(save(target, tmp_path), **flags)
    plain = formats.copy()
    formats.clear()
    engine = open_engine(tmp_path, speculative=head.save(tmp_path / "head"), **flags)
    assert set(plain) == {"dense"}
    assert formats[-len(plain) :] == plain  # the head is loaded first
    assert ("fp8" if "wgmma" in engine.ops.gpu.features else "int8") in formats
    if HAS_GPU:
        (answer,) = run(engine, [prompt := random_prompt(70)], max_tokens=9, temperature=0)
        rows = oracle_logprobs(target, prompt + answer.tokens)[len(prompt) - 1 : -1]
        assert (rows.max(1) - rows[range(9), answer.tokens]).max() < 0.2


@needs_gpu
def test_whisper(tmp_path):
    sizes = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 64)]
    }
    ids = dict.fromkeys(
        ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0
    )
    config = transformers.WhisperConfig(
        vocab_size=203, d_model=64, max_source_positions=100, **sizes, **ids
    )
    model = randomized(transformers.WhisperForConditionalGeneration(config))
    with torch.no_grad():
        for convolution in model.model.encoder.conv1, model.model.encoder.conv2:
            convolution.weight /= 10
    engine = open_engine(save(model, tmp_path), device="cuda", **SMALL)
    sources, prompt = torch.randn(3, 200, 80), random_prompt(4)
    for id, source in enumerate(sources):
        params = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
        engine.add(Request(id, prompt, params, str(id), source.numpy().tobytes()))
    answers = [list(prompt) for _ in sources]
    while engine.busy:
        for update in engine.step():
            answers[update.request_id] += update.tokens
    logits = model(sources.mT, decoder_input_ids=torch.tensor(answers)).logits
    assert logits[:, 3:-1].argmax(-1).tolist() == [answer[4:] for answer in answers]


@needs_gpu
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v4"])
def test_an_fp8_cache(tmp_path, family):
    save(tiny_model(family, head_dim=32), tmp_path)
    flags = {"dtype": "float16", "kv_cache_dtype": "fp8", **SMALL}
    ours, reference = (
        run(
            open_engine(tmp_path, device=device, **flags),
            [random_prompt(150)],
            max_tokens=3,
            prompt_logprobs=0,
        )[0]
        for device in ("cuda", "reference")
    )
    pairs = zip(ours.prompt_logprobs, reference.prompt_logprobs, strict=True)
    assert np.median([abs(a.logprob - b.logprob) for a, b in pairs]) < 0.05


@needs_gpu
def test_recording_changes_no_tensor(half):
    x, total = (half.upload(np.ones((2, 64), half.dtype)) for _ in range(2))
    norm = Norm(half.upload(np.ones(64, np.float32)), 0.0)
    replay = half.record(lambda: half.norm.add_rms_norm(x, total, norm))
    assert (total == 1).all()
    replay()
    replay()
    assert (total == 3).all()

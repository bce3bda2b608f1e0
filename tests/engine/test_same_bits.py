"""On a CPU, a request gives the same bits whatever happens around it."""

import pytest

from tests.support.engine import open_engine, random_prompt, run
from tests.support.tiny import save, tiny_model

PARAMS = {
    "max_tokens": 70,
    "seed": 5,
    "top_p": 0.95,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "logprobs": 3,
}
PROMPTS = [random_prompt(length, seed=length) for length in (270, 100, 33, 1)]
PROMPTS += [PROMPTS[0][:150] + random_prompt(20), PROMPTS[1]]


@pytest.fixture(
    scope="module",
    params=[
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"dtype": "float32"}),
        ("qwen3", {"quantization": "int4"}),
        ("qwen2", {"quantization": "int8", "dtype": "float16"}),
        ("granitemoe", {"quantization": "int4"}),
        ("mixtral", {"quantization": "fp8"}),
        ("qwen3_5_moe_text", {"quantization": "int4"}),
    ],
    ids=lambda case: "-".join([case[0], *case[1].values()]),
)
def start(request, tmp_path_factory):
    model_type, fixed = request.param
    folder = save(tiny_model(model_type), tmp_path_factory.mktemp(model_type))
    return lambda **flags: open_engine(folder, device="cpu", **fixed, **flags)


@pytest.fixture(scope="module")
def alone(start):
    engine = start(prefix_cache=False, threads=1)
    return [run(engine, [prompt], prompt_logprobs=1, **PARAMS)[0] for prompt in PROMPTS]


@pytest.mark.parametrize(
    "flags",
    [{}, {"max_num_batched_tokens": 7}, {"max_num_seqs": 2, "threads": 3}],
    ids=["crowd", "chunked", "queued"],
)
def test_in_company(start, alone, flags):
    assert run(start(**flags), PROMPTS, prompt_logprobs=1, **PARAMS) == alone


def test_on_a_cache_hit(start, alone):
    engine = start()
    run(engine, PROMPTS, **PARAMS)
    warm = run(engine, PROMPTS, **PARAMS)
    assert [answer.cached_tokens for answer in warm] == [256, 96, 32, 0, 160, 96]
    assert [answer.logprobs for answer in warm] == [answer.logprobs for answer in alone]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_after_preemption(start, alone, prefix_cache):
    engine = start(max_total_tokens=352, max_num_batched_tokens=50, prefix_cache=prefix_cache)
    assert run(engine, PROMPTS, prompt_logprobs=1, **PARAMS) == alone
    assert engine.load().preemptions > 0
    assert engine.load().pages_in_use == 0


def test_eager(start, alone, monkeypatch):
    engine = start()
    monkeypatch.setattr(engine.ops, "recorded_size", lambda requests: None)
    assert run(engine, PROMPTS, prompt_logprobs=1, **PARAMS) == alone


def test_padded_and_planned_ahead_as_on_a_gpu(start, alone, monkeypatch):
    engine = start(max_total_tokens=352)
    monkeypatch.setattr(engine.ops, "recorded_size", lambda requests: 8)
    monkeypatch.setattr(engine.ops, "steps_ahead", 1)
    assert run(engine, PROMPTS, prompt_logprobs=1, **PARAMS) == alone


@pytest.mark.parametrize("most_recordings", [2, 128])
def test_prompts_padded_and_replayed_as_on_a_gpu(start, alone, monkeypatch, most_recordings):
    engine, sizes = start(max_num_batched_tokens=64, prefix_cache=False), {32, 64}
    monkeypatch.setattr("whimbrel.runner.graph_runner._MOST_WITH_PROMPTS", most_recordings)
    monkeypatch.setattr(engine.ops, "recorded_size", lambda requests: requests + requests % 2)
    monkeypatch.setattr(engine.ops, "recorded_tokens", lambda tokens: tokens + -tokens % 32)
    for order in slice(None), slice(None, None, -1):
        answers = run(engine, PROMPTS[order], **PARAMS)
        assert [each.logprobs for each in answers] == [each.logprobs for each in alone[order]]
    shapes = [key[1] for key in engine._runner.graphs._recordings if key[0] == "prompts"]
    assert 1 < len(shapes) <= most_recordings and {shape.tokens for shape in shapes} <= sizes

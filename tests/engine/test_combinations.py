"""Any mix of features gives the bits of a plain run with the same weights and cache type."""

import random
from functools import cache

import pytest

from tests.support.engine import open_engine, random_prompt, run
from tests.support.quantized import SCHEMES, quantized_checkpoint
from tests.support.tiny import FAMILIES, save, tiny_model

STORED = ["awq", "gptq-desc-act", "compressed-int8", "compressed-mxfp4", "fp8-block"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: save(tiny_model(family), tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", *FAMILIES])
def test_a_float_checkpoint(folder_of, family, seed):
    rng = random.Random(f"{family}{seed}")
    check_a_mix(rng, folder_of(family), rng.choice([None, "int4", "int8", "fp8"]), seed)


@pytest.mark.parametrize("scheme", STORED)
def test_a_quantised_checkpoint(tmp_path, scheme):
    rng = random.Random(scheme)
    quantized_checkpoint(tmp_path, SCHEMES[scheme], rng.choice(["llama", "qwen3_moe"]))
    check_a_mix(rng, tmp_path, None, rng.randrange(2))


def check_a_mix(rng, folder, quantization, seed):
    numbers = {
        "device": "cpu",
        "dtype": "bfloat16",
        "quantization": quantization,
        "kv_cache_dtype": rng.choice(["auto", "fp8"]),
    }
    features = {
        "max_total_tokens": rng.choice([None, 320]),
        "max_num_batched_tokens": rng.choice([None, 37]),
        "prefix_cache": rng.random() < 0.8,
        "threads": rng.choice([1, 3]),
        "speculative": ["ngram", rng.choice([None, str(folder)])][seed % 2],
        "speculative_adaptive": False,
    }
    stem = random_prompt(140, seed)
    prompts = [stem, stem[:70] + stem[:30], stem[:3], random_prompt(60, 9), stem[:130]]
    params = {
        "max_tokens": 45,
        "seed": seed,
        "logprobs": 2,
        "temperature": rng.choice([0, 0.3]),
        "frequency_penalty": rng.choice([0, 0.2]),
        "prompt_logprobs": rng.choice([None, None, 1]),
    }
    plain = open_engine(folder, prefix_cache=False, **numbers)
    expected = [run(plain, [prompt], **params)[0] for prompt in prompts]
    engine = open_engine(folder, **numbers, **features)
    assert run(engine, prompts, **params) == expected
    assert run(engine, prompts[::-1], **params) == expected[::-1]
    assert engine.load().pages_in_use == 0

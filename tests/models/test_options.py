"""An option that changes the arithmetic is built or refused, and never ignored."""

import copy
from dataclasses import fields

import numpy as np
import pytest
import transformers

from tests.support.engine import random_prompt
from tests.support.tiny import FAMILIES, SIZES, oracle_logprobs, tiny_model
from whimbrel.core.errors import CheckpointError
from whimbrel.models import read_config
from whimbrel.models.drafts.eagle import EagleConfig

COMMON = {field.name for field in fields(transformers.PreTrainedConfig)}


def other_value(key, value):
    match value:
        case bool():
            return not value
        case int():
            return value + 1
        case float():
            return value / 2 + 0.125
        case str() if "act" in key:
            return "relu"
    return None


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", *FAMILIES])
def test_a_key_that_we_do_not_read_does_nothing_in_transformers(family):
    model, prompt = tiny_model(family), random_prompt(40)
    config, expected = model.config.to_dict(), oracle_logprobs(model, prompt)
    ours, ignored = read_config(config), []
    for key in {field.name for field in fields(model.config)} - COMMON:
        if (value := other_value(key, config.get(key))) is None:
            continue
        try:
            if read_config(config | {key: value}) != ours:
                continue
        except CheckpointError:
            continue
        changed = type(model.config).from_dict(copy.deepcopy(config) | {key: value})
        other = transformers.AutoModelForCausalLM.from_config(changed, attn_implementation="eager")
        if other.state_dict().keys() == model.state_dict().keys():  # else the tensors tell us
            other.load_state_dict(model.state_dict())
            actual = oracle_logprobs(other.eval(), prompt)  # Mamba's chunk size moves the rounding
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5, err_msg=key)
            ignored.append(key)
    assert "use_cache" in ignored


def config_of(family, **changes):
    return SIZES | FAMILIES.get(family, {}) | {"model_type": family} | changes


@pytest.mark.parametrize(
    ("family", "key", "neutral", "other"),
    [
        ("llama", "rope_interleaved", False, True),
        ("llama", "clip_qkv", None, 8.0),
        ("llama", "embedding_multiplier", 1.0, 12),
        ("mixtral", "scoring_func", "softmax", "sigmoid"),
        ("cohere2", "use_parallel_block", True, False),
        ("gemma3_text", "attn_logit_softcapping", None, 50.0),
        ("deepseek_v2", "norm_topk_prob", False, True),
        ("deepseek_v3", "topk_method", "noaux_tc", "greedy"),
        ("deepseek_v4", "n_shared_experts", 1, 0),
    ],
)
def test_a_key_of_the_makers_or_of_another_family(family, key, neutral, other):
    read_config(config_of(family, **{key: neutral}))
    with pytest.raises(CheckpointError, match=f"{key} .* is not supported in this family"):
        read_config(config_of(family, **{key: other}))


def test_an_eagle_head_may_carry_its_targets_keys():
    assert EagleConfig.of(config_of("llama", swiglu_limit=7.0)) == EagleConfig.of(
        config_of("llama")
    )


def test_the_indexer_pairs_values_as_the_config_says():
    config = read_config(config_of("glm_moe_dsa", indexer_rope_interleave=False))
    assert not config.layer(0).mixer.indexer.interleaved


def test_the_context_ends_where_dual_chunk_attention_would_begin():
    chunks = {"chunk_size": 256, "local_size": 8, "original_max_position_embeddings": 512}
    assert read_config(config_of("qwen2", dual_chunk_attention_config=chunks)).context == 256

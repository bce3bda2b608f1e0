import math

import pytest

from whimbrel.core.errors import RequestError, SettingsError
from whimbrel.core.request import Limits
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings

LIMITS = Limits(context=10, vocab_size=50)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("n", 0),
        ("n", True),
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", 10**400),
        ("top_p", "0.5"),
        ("top_k", 1.5),
        ("seed", 2**64),
        ("max_tokens", -1),
        ("repetition_penalty", 0),
        ("stop", [""]),
        ("stop", 3),
        ("stop_token_ids", [-1]),
        ("logit_bias", {3: 101}),
        ("logit_bias", {"3": 1}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_setting_is_named(field, value):
    with pytest.raises(RequestError, match=field) as caught:
        SamplingParams(**{field: value})
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "empty"),
        ([1] * 7, {"max_tokens": 4}, "7 tokens and max_tokens of 4 make 11.* limit of 10"),
        ([1] * 10, {"max_tokens": None}, "10 tokens leaves no room"),
        ([1, 50], {}, "token id 50 in prompt"),
        ([-1], {}, "token id -1 in prompt"),
        ([1], {"stop_token_ids": [50]}, "token id 50 in stop_token_ids"),
        ([1], {"logit_bias": {50: 1}}, "token id 50 in logit_bias"),
        ([1], {"logprobs": 51}, "logprobs is 51"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(prompt, params, message):
    with pytest.raises(RequestError, match=message):
        LIMITS.check(prompt, SamplingParams(**{"max_tokens": 1} | params))


@pytest.mark.parametrize("flags", [{"dtype": "int8"}, {"threads": 0}, {"max_model_len": "8k"}])
def test_a_bad_flag_is_named(flags):
    with pytest.raises(SettingsError, match=next(iter(flags))):
        EngineSettings(**flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"device": "cpu"}, "device cuda, not cpu"),
        ({"dtype": "float32"}, "float32"),
    ],
)
def test_what_flashinfer_cannot_run_is_refused_before_loading(flags, message):
    with pytest.raises(SettingsError, match=message):
        EngineSettings(attention_backend="flashinfer", **flags)

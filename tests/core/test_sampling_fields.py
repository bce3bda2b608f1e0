"""What is derived from the declarations in `SamplingParams` agrees with them."""

import math
import re

import pytest

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SAMPLING_FIELDS, SamplingParams
from whimbrel.ops.sampling import FloatParam, IntParam, Uses
from whimbrel.server.openapi import describe
from whimbrel.text.generation_defaults import sampling_defaults

NUMBERS = [field for field in SAMPLING_FIELDS if field.kind in (int, float)]


@pytest.fixture(scope="module")
def headers(request):
    return "".join(path.read_text() for path in (request.config.rootpath / "csrc").rglob("*.h"))


@pytest.mark.parametrize(
    ("struct", "c_type", "columns"),
    [("FloatParams", "float", FloatParam), ("IntParams", "uint32_t", IntParam)],
)
def test_the_cpp_structs_have_the_declared_columns(headers, struct, c_type, columns):
    (body,) = re.findall(rf"struct {struct} {{(.*?)}};", headers, re.DOTALL)
    members = re.sub(r"//.*|static [^;]*;", "", body)
    names = [word for word in re.findall(r"\w+", members) if word != c_type]
    assert list(enumerate(names)) == [(column, column.name.lower()) for column in columns]


def test_the_cpp_flags_are_the_declared_ones(headers):
    (body,) = re.findall(r"struct IntParams {(.*?)};", headers, re.DOTALL)
    flags = {name.upper(): int(value) for name, value in re.findall(r"k(\w+) = (\d+)", body)}
    assert flags == {flag.name: flag for flag in Uses}


@pytest.mark.parametrize("field", NUMBERS, ids=lambda field: field.name)
def test_a_range_includes_its_ends_and_no_more(field):
    for end, step in (field.low, -1), (field.high, 1):
        if end < math.inf:
            SamplingParams(**{field.name: end})
            with pytest.raises(RequestError, match=f"^{field.name} takes"):
                SamplingParams(**{field.name: end + step})


@pytest.mark.parametrize("body", ["CompletionBody", "ChatBody", "ResponsesBody", "MessagesBody"])
def test_every_api_describes_the_shared_fields(body):
    described = describe()["components"]["schemas"][body]["properties"]
    assert {field.name for field in SAMPLING_FIELDS if not field.per_api} <= set(described)
    assert {"type": "number", "minimum": -2, "maximum": 2} in described["presence_penalty"]["anyOf"]


def test_a_model_sets_defaults_under_the_keys_of_transformers():
    same = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "repetition_penalty": 1.1}
    same |= {"presence_penalty": 0.2, "frequency_penalty": 0.3}
    config = same | {"max_new_tokens": 9, "stop_strings": ["."], "seed": 1, "max_tokens": 2}
    assert sampling_defaults(config) == same | {"max_tokens": 9, "stop": ["."]}

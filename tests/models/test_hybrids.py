"""The families with recurrent layers against transformers, in float32."""

from functools import partial

import pytest

from tests.support.engine import assert_engine_matches, open_engine
from tests.support.tiny import HYBRID_FAMILIES, oracle_logprobs, save, tiny_model


def check(model, folder, device="cpu", **options):
    engine = open_engine(folder, device=device, dtype="float32", max_num_batched_tokens=29)
    assert_engine_matches(engine, partial(oracle_logprobs, model), **options)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("model_type", HYBRID_FAMILIES)
def test_family(tmp_path, device, model_type):
    model = tiny_model(model_type)
    check(model, save(model, tmp_path), device, lengths=(150, 2))

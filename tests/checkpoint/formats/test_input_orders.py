"""GPTQ's `desc_act`, where q, k and v, or gate and up, each have their own order of inputs."""

from functools import partial
from itertools import count

import pytest
import torch

from tests.support.engine import assert_engine_matches, open_engine
from tests.support.quantized import gptq, quantized_checkpoint
from tests.support.tiny import oracle_logprobs


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_linears_of_one_input_with_different_orders(tmp_path, device):
    scheme, seeds = gptq(desc_act=True), count()

    def convert(weight):
        torch.manual_seed(next(seeds))
        return scheme.convert(weight)

    folder, oracle = quantized_checkpoint(
        tmp_path, scheme._replace(convert=convert), num_hidden_layers=1
    )
    engine = open_engine(folder, device=device, dtype="float32")
    assert_engine_matches(engine, partial(oracle_logprobs, oracle), lengths=(40,))

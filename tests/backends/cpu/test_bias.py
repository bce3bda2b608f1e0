"""A linear layer keeps its bias when its weights are quantised at load time."""

import numpy as np
import pytest

from tests.support.kernels import activations, backends
from whimbrel.ops.weights import Dense


@pytest.mark.parametrize("quantization", ["int4", "int8", "fp8"])
def test_an_input_of_zeros_gives_the_bias(isa, rng, quantization):
    weight = Dense(activations(rng, 48, 128), bias=activations(rng, 48))
    for ops in backends(isa):
        packed = ops.linear.pack([weight], quantization=quantization)
        (output,) = ops.linear.linear(np.zeros((1, 128), np.float32), packed)
        np.testing.assert_array_equal(output, weight.bias)

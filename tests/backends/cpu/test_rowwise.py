from operator import attrgetter

import numpy as np
import pytest

from tests.support.kernels import activations, assert_close, backends
from whimbrel.ops.activation import GELU_TANH, Activation
from whimbrel.ops.moe import Routing
from whimbrel.ops.norm import Norm
from whimbrel.ops.weights import Dense


def agree(isa, op, *arguments):
    cpu, reference = backends(isa, "float32")
    assert_close(attrgetter(op)(cpu)(*arguments), attrgetter(op)(reference)(*arguments))


@pytest.mark.parametrize("shape", [(54,), (3, 18)])
@pytest.mark.parametrize("centered", [False, True])
def test_norms(isa, rng, shape, centered):
    bias = activations(rng, *shape) if centered else None
    norm = Norm(activations(rng, *shape), 1e-5, centered, bias)
    agree(isa, "norm.rms_norm", activations(rng, 5, 60)[:, 3:57] + 2, norm)


@pytest.mark.parametrize("activation", [GELU_TANH, Activation(1.702, limit=2.0, shift=1.0)])
def test_activations(isa, rng, activation):
    agree(
        isa, "activation.gate", 3 * activations(rng, 4, 37), 3 * activations(rng, 4, 37), activation
    )


def test_gelu_and_row_factors(isa, rng):
    x = 3 * activations(rng, 4, 37)
    agree(isa, "activation.gelu", x)
    agree(isa, "tensor.scale_rows", x, activations(rng, 4, 1))


def test_capped_logits(isa, rng):
    x, weight = activations(rng, 3, 32), Dense(activations(rng, 21, 32))
    assert_close(
        *(
            ops.linear.logits(x, ops.linear.pack([weight]), 0.5, 2.0)
            for ops in backends(isa, "float32")
        )
    )


BIAS = np.linspace(-0.3, 0.3, 12, dtype=np.float32)
TABLE = np.arange(15, dtype=np.int32).reshape(5, 3) % 12


@pytest.mark.parametrize(
    "routing",
    [
        Routing(3, False, scale=16.0, groups=4, kept_groups=2),
        Routing(3, True, "sigmoid", 2.5, groups=3, kept_groups=2, bias=BIAS),
        Routing(1, False, "sigmoid"),
        Routing(3, True, "sqrtsoftplus", 1.5, bias=BIAS),
        Routing(3, True, "sqrtsoftplus", table=TABLE),
    ],
)
def test_routing(rng, routing):
    logits, tokens = activations(rng, 40, 12), rng.integers(5, size=40, dtype=np.int32)
    (weights, ids), expected = (
        ops.moe.route(logits, routing, tokens) for ops in backends("portable")
    )
    np.testing.assert_array_equal(ids, expected[1])
    assert_close(weights, expected[0])

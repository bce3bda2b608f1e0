"""Norms, gates and gathers, against the reference back end."""

import numpy as np
import pytest

from tests.support.gpu import assert_close, strided
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.ops.activation import GELU_TANH, SILU, Activation
from whimbrel.ops.norm import Norm

reference = ReferenceBackend()
shapes = pytest.mark.parametrize("shape", [(0, 64), (3, 50), (2, 5120)])


@shapes
def test_norms(ops, shape):
    gain = np.random.default_rng(0).normal(1, 0.3, shape[1]).astype(np.float32)
    norm, plain = Norm(ops.upload(gain), 0.1), Norm(gain, 0.1)
    (x, host), (residual, total) = strided(ops, *shape), strided(ops, *shape, seed=1)
    assert_close(ops, ops.norm.rms_norm(x, norm), reference.norm.rms_norm(host, plain))
    expected = reference.norm.add_rms_norm(host, total, plain, 0.3)
    assert_close(ops, ops.norm.add_rms_norm(x, residual, norm, 0.3), expected)
    assert_close(ops, residual, total)


@pytest.mark.parametrize("shape", [(54,), (3, 18)])
def test_layer_norm_and_groups(ops, shape):
    gain, bias = np.random.default_rng(0).normal(1, 0.3, (2, *shape)).astype(np.float32)
    norm = Norm(ops.upload(gain), 0.1, True, ops.upload(bias))
    x, host = strided(ops, 5, 54)
    assert_close(
        ops, ops.norm.rms_norm(x, norm), reference.norm.rms_norm(host, Norm(gain, 0.1, True, bias))
    )
    with pytest.raises(ValueError, match="54 weights for rows of 50"):
        ops.norm.rms_norm(x[:, :50], norm)


@shapes
@pytest.mark.parametrize("activation", [SILU, GELU_TANH, Activation(1.702, limit=1.0, shift=1.0)])
def test_gate(ops, shape, activation):
    device, host = zip(strided(ops, *shape), strided(ops, *shape, seed=1), strict=True)
    assert_close(
        ops, ops.activation.gate(*device, activation), reference.activation.gate(*host, activation)
    )


@shapes
def test_gelu_and_row_factors(ops, shape):
    (x, host), factors = strided(ops, *shape), np.arange(shape[0], dtype=np.float32)[:, None] + 2
    assert_close(ops, ops.activation.gelu(x), reference.activation.gelu(host))
    assert_close(
        ops,
        ops.tensor.scale_rows(x, ops.upload(factors)),
        reference.tensor.scale_rows(host, factors),
    )


@shapes
def test_take_rows(ops, shape):
    (x, host), rows = strided(ops, *shape), np.arange(shape[0], dtype=np.int32).repeat(2)[::-1]
    np.testing.assert_array_equal(ops.read(ops.tensor.take_rows(x, ops.upload(rows)))(), host[rows])

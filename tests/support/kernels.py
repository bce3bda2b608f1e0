"""Comparing a back end's ops with the reference's."""

import numpy as np

from whimbrel.backends.cpu import CpuBackend
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.ops.tensor import BFLOAT16


def backends(isa, dtype="bfloat16", threads=2):
    return CpuBackend(dtype, threads, isa), ReferenceBackend(dtype)


def activations(rng, *shape):
    """Float32 values that BF16 holds exactly, so that BF16 products have nothing to round."""
    return rng.normal(0, 1, shape).astype(BFLOAT16).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    """Assert closeness to within `tolerance` of the largest expected magnitude."""
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))

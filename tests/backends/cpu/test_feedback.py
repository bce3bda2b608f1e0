"""Rounding with scales, a rotation and feedback, against NumPy on whole matrices."""

import numpy as np
import pytest

from whimbrel._native import Element
from whimbrel.backends.cpu import CpuBackend
from whimbrel.backends.cpu.feedback import Rounder
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.deferred import calibrated_weight
from whimbrel.ops.tensor import BFLOAT16
from whimbrel.ops.weights import Dense

ROWS, COLUMNS = 70, 192
HADAMARD = (-1.0) ** np.bitwise_count(np.arange(64)[:, None] & np.arange(64))
ROTATION = np.kron(np.eye(COLUMNS // 64), HADAMARD)


def inputs(rng, tokens):
    """As a model's: a few strong directions, and columns of very different sizes."""
    fixed = np.random.default_rng(1)
    shared = rng.normal(0, 1, (tokens, 8)) @ fixed.normal(0, 1, (8, COLUMNS))
    x = (shared + rng.normal(0, 1, (tokens, COLUMNS))) * fixed.lognormal(0, 1, COLUMNS)
    return x.astype(np.float32)


def test_the_codes_are_those_of_gptq_on_the_whole_hessian(isa, rng):
    cpu = CpuBackend("float32", 2, isa).native
    values = rng.normal(0, 1, (ROWS, COLUMNS)).astype(np.float32)
    diagonal, scales = rng.uniform(0.5, 4, (2, COLUMNS)).astype(np.float32)
    factor = rng.normal(0, 0.5, (COLUMNS, 64)).astype(np.float32)
    plan, grids = cpu.plan_feedback(diagonal, factor), np.array([[1, 0], [0.9, 0.25]], np.float32)
    weight = calibrated_weight(
        *cpu.round_with_feedback(values.view(np.uint8), Element.float32, scales, plan, grids)
    )
    ours, steps = weight.dequantize(), weight.scales.expand()
    zeros = 8 - weight.offsets.expand() / steps
    whole = np.rint(ours / weight.scales.outer)
    assert whole.min() >= -128
    assert whole.max() <= 127

    hessian = ROTATION @ (np.diag(diagonal) + factor @ factor.T) @ ROTATION
    upper, targets = np.linalg.cholesky(np.linalg.inv(hessian)).T, values * scales @ ROTATION
    for k in range(COLUMNS):
        step, zero = steps[:, k // 64], zeros[:, k // 64].astype(float)
        exact = np.clip(targets[:, k] / step + zero, 0, 15)
        assert np.abs(ours[:, k] / step + zero - exact).max() < 0.501
        targets -= np.outer((targets[:, k] - ours[:, k]) / upper[k, k], upper[k])


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
def test_outputs_change_far_less_than_with_plain_rounding(isa, rng, dtype):
    values, x = rng.standard_t(5, (ROWS, COLUMNS)).astype(dtype), inputs(rng, 400)
    cpu, other = CpuBackend("bfloat16", 3, isa), CpuBackend("bfloat16", 1, isa)
    rounder, again = (Rounder(it.native, [values], x, np.ones(400, "f")) for it in (cpu, other))
    weight = rounder(values)
    np.testing.assert_array_equal(weight.codes, again(values).codes)
    matrix = cpu.linear.pack([weight])
    matrix.set_input_scales(rounder.input_scales[None].view(np.uint16))

    fresh = inputs(rng, 50)
    exact, ours = fresh @ values.astype(float).T, cpu.linear.linear(fresh, matrix)
    plain = cpu.linear.linear(fresh, cpu.linear.pack([Dense(values)], quantization="int4"))
    assert np.square(ours - exact).sum() < 0.15 * np.square(plain - exact).sum()
    np.testing.assert_array_equal(cpu.linear.linear(fresh[:1], matrix), ours[:1])
    formula = fresh * rounder.input_scales.astype(float) @ ROTATION @ weight.dequantize().T
    unrounded = CpuBackend("float32", 1, isa).linear.linear(fresh, matrix)
    np.testing.assert_allclose(unrounded, formula, atol=1e-5 * np.abs(formula).max())


@pytest.mark.parametrize("sample", ["none", "one", "zeros", "nan", "one vast column"])
def test_a_sample_that_says_little_does_no_harm(rng, sample):
    values, x = rng.normal(0, 1, (ROWS, COLUMNS)).astype(np.float32), inputs(rng, 20)
    vast = np.where(np.arange(COLUMNS) == 3, np.float32(1e6), x)
    given = {"none": x[:0], "one": x[:1], "zeros": 0 * x, "nan": np.nan * x}.get(sample, vast)
    rounder = Rounder(CpuBackend("float32", 1).native, [values], given, np.ones(len(given), "f"))
    restored = rounder(values).dequantize() @ ROTATION * rounder.input_scales.astype(float)
    assert np.square(restored - values).mean() < 0.03


def test_weights_that_are_not_finite_are_refused(isa, rng):
    values = np.ones((ROWS, COLUMNS), np.float32)
    values[-1, -1] = np.inf
    rounder = Rounder(
        CpuBackend("float32", 2, isa).native, [values], inputs(rng, 4), np.ones(4, "f")
    )
    with pytest.raises(CheckpointError, match="infinite or NaN"):
        rounder(values)

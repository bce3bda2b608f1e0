"""`whimbrel.kernels` against the W4A8 formula, written out here in integers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from whimbrel.kernels import fused_experts, int4_scaled_mm, pack_awq
from whimbrel.ops.tensor import BFLOAT16

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
rng = np.random.default_rng(0)


class Awq:
    def __init__(self, *shape, group):
        *stack, inputs, outputs = shape
        self.group = group
        self.q = rng.integers(0, 16, shape)
        self.z = rng.integers(0, 16, (*stack, inputs // group, outputs))
        self.scales = rng.uniform(0.005, 0.03, self.z.shape).astype(np.float16)

    def tensors(self):
        def words(values):
            shifts = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7])
            packed = (values.reshape(*values.shape[:-1], -1, 8) << shifts).sum(axis=-1)
            return packed.astype(np.uint32).view(np.int32)

        return words(self.q), words(self.z), self.scales

    def formula(self, x, expert=...):
        q, z, scales, y = self.q[expert], self.z[expert], self.scales[expert], 0
        size = min(self.group, 128)
        for start in range(0, len(q), size):
            block, group = x[:, start : start + size].astype(np.float32), start // self.group
            largest = np.maximum(np.abs(block).max(axis=1, keepdims=True), np.float32(1e-7))
            steps = np.rint(block * (127 / largest)).astype(int)
            y += steps @ (q[start : start + size] - z[group]) * (largest / 127) * scales[group]
        return y

    def experts(self, down, x, weights, ids):
        y = np.zeros(x.shape)
        for token, slot in zip(*np.nonzero(ids >= 0), strict=True):
            gate, up = np.split(self.formula(x[token : token + 1], ids[token, slot]), 2, axis=1)
            inner = gate / (1 + np.exp(-gate)) * up
            y[token] += weights[token, slot] * down.formula(inner, ids[token, slot])[0]
        return y


def error(actual, expected):
    if isinstance(actual, torch.Tensor):
        actual = actual.float().cpu().numpy()
    return np.abs(actual.astype(np.float64) - expected).max() / np.abs(expected).max()


def moe(tokens=5):
    w13, w2 = Awq(4, 128, 192, group=64), Awq(4, 96, 128, group=32)
    x, ids = rng.normal(size=(tokens, 128)).astype(np.float32), rng.integers(-1, 4, (tokens, 2))
    return w13, w2, x, rng.uniform(size=ids.shape).astype(np.float32), ids


@pytest.mark.parametrize("group", [32, 64, 128, 320])
@pytest.mark.parametrize("rows", [1, 40])
def test_linear_follows_the_formula(group, rows):
    inputs = 640 if group <= 128 else group
    awq, bias = Awq(inputs, 72, group=group), rng.normal(size=72).astype(np.float32)
    x = rng.normal(size=(rows, inputs)).astype(np.float32)
    assert error(int4_scaled_mm(x, pack_awq(*awq.tensors()), bias), awq.formula(x) + bias) < 1e-5


def test_experts_follow_the_formula():
    w13, w2, x, weights, ids = moe()
    before = x.copy()
    y = fused_experts(x, pack_awq(*w13.tensors()), pack_awq(*w2.tensors()), weights, ids)
    assert error(y, w13.experts(w2, x, weights, ids)) < 1e-5
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_arrays_keep_their_type_and_leading_axes(dtype):
    awq, x = Awq(64, 16, group=32), rng.normal(size=(2, 3, 128)).astype(dtype)[..., ::2]
    weight = pack_awq(*awq.tensors())
    y = int4_scaled_mm(x, weight)
    assert (y.dtype, y.shape) == (dtype, (2, 3, 16))
    assert error(y[1], awq.formula(x[1])) < 2**-8
    assert int4_scaled_mm(x[:0], weight).shape == (0, 3, 16)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_come_back_as_tensors(device, dtype):
    def put(*arrays):
        return [torch.from_numpy(array).to(device) for array in arrays]

    # A GPU leaves x unrounded, so it differs from the formula by the formula's own rounding.
    tolerance = 0.01 if device == "cpu" else 0.04
    w13, w2, x, weights, ids = moe()
    given = put(x)[0].to(dtype).requires_grad_()
    x = given.detach().float().cpu().numpy()
    packed = pack_awq(*put(*w13.tensors())), pack_awq(*put(*w2.tensors()))
    y = fused_experts(given, *packed, *put(weights, ids))
    assert (y.dtype, y.device) == (dtype, given.device)
    assert error(y, w13.experts(w2, x, weights, ids)) < tolerance

    first, bias = pack_awq(*put(*(t[0] for t in w13.tensors()))), np.ones(192, np.float32)
    y = int4_scaled_mm(given, first, *put(bias))
    assert (y.dtype, y.device) == (dtype, given.device)
    assert error(y, w13.formula(x, 0) + bias) < tolerance


def test_threads_may_share_a_weight():
    weight = pack_awq(*Awq(256, 256, group=64).tensors())
    inputs = rng.normal(size=(64, 8, 256)).astype(np.float32)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: int4_scaled_mm(x, weight), inputs))
    np.testing.assert_array_equal(results, int4_scaled_mm(inputs, weight))


def test_bad_arguments_are_named():
    w13, w2, x, weights, ids = moe()
    qweight, qzeros, scales = w13.tensors()
    up, down = pack_awq(qweight, qzeros, scales), pack_awq(*w2.tensors())
    one = pack_awq(qweight[0], qzeros[0], scales[0])
    cases = [
        (TypeError, "qweight", pack_awq, (qweight.tolist(), qzeros, scales)),
        (TypeError, "qzeros", pack_awq, (qweight, qzeros.astype(np.int64), scales)),
        (ValueError, "scales", pack_awq, (qweight, qzeros, scales[:3])),
        (ValueError, "scales", pack_awq, (qweight, qzeros, scales[..., :8])),
        (ValueError, "scales", pack_awq, (qweight, qzeros, scales * np.inf)),
        (ValueError, "empty", pack_awq, (qweight[:0], qzeros[:0], scales[:0])),
        (TypeError, "weight", int4_scaled_mm, (x, qweight)),
        (ValueError, "one matrix", int4_scaled_mm, (x, up)),
        (ValueError, "x has shape", int4_scaled_mm, (x[:, :64], one)),
        (TypeError, "x must be", int4_scaled_mm, (x.astype(np.float64), one)),
        (ValueError, "bias", int4_scaled_mm, (x, one, x[0])),
        (ValueError, "x is on meta", int4_scaled_mm, (torch.empty(1, 128, device="meta"), one)),
        (ValueError, "w2", fused_experts, (x, up, up, weights, ids)),
        (ValueError, "topk_weights", fused_experts, (x, up, down, weights[:, :1], ids)),
        (TypeError, "topk_ids", fused_experts, (x, up, down, weights, weights)),
        (ValueError, "topk_ids", fused_experts, (x, up, down, weights, ids + 2**32)),
        (ValueError, "topk_ids", fused_experts, (x, up, down, weights, ids * 0 - 2)),
        (ValueError, "from 0 to 3", fused_experts, (x, up, down, weights, ids * 0 + 4)),
    ]
    for kind, message, function, arguments in cases:
        with pytest.raises(kind, match=message):
            function(*arguments)


def test_the_example_runs_without_pytorch():
    example = Path(__file__).parents[2] / "examples" / "int4_kernels.py"
    code = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(example)!r})"
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "fused_experts: (3, 256)" in output.stdout

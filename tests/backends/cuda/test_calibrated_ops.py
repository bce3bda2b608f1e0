"""Products with calibrated int4, against NumPy and against the CPU's rounding of the same."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.support.calibration import floats_of, readable, rotated, round_for
from tests.support.gpu import HALF, HAS_GPU, assert_close, on_gpu, open_gpu, strided
from whimbrel.backends.cpu import CpuBackend
from whimbrel.backends.cuda import dispatch, tuning
from whimbrel.backends.cuda.linear import hopper_gemm, hopper_gemv
from whimbrel.backends.cuda.linear.ops import expand
from whimbrel.backends.cuda.linear.rotation import rotate
from whimbrel.backends.cuda.moe import ops as moe
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.core.errors import SettingsError
from whimbrel.ops.activation import RELU2, SILU
from whimbrel.ops.weights import Dense

reference = ReferenceBackend()
INT4 = {"quantization": "int4"}
EXPERTS, TOP_K = 3, 2


def inputs(tokens, columns, seed=0):
    """Correlated, and with a few large columns, as a trained model's are. Any type holds them."""
    directions = np.random.default_rng(columns).normal(0, 0.4, (8, columns))
    random = np.random.default_rng([seed, tokens])
    x = random.normal(0, 0.3, (tokens, columns)) + random.normal(0, 1, (tokens, 8)) @ directions
    x[:, ::16] *= 8
    return (x / 4).astype("bfloat16").astype(np.float16).astype(np.float32)


def matrix(rows, columns, seed=0):
    random = np.random.default_rng([seed, rows, columns])
    values, bias = random.normal(0, columns**-0.5, (rows, columns)), random.normal(0, 0.1, rows)
    return readable(values.astype(np.float32), bias.astype(np.float32))


def given(ops, x):
    return ops.upload(x.astype(ops.activation_dtype))


def taken(ops, y):
    return ops.read(y)().astype(np.float32)


def calibrated_linear(ops, parts, sample):
    deferred = ops.defer_rounding(calibrates=True)
    weight = ops.linear.pack(parts, **INT4)
    round_for(deferred, lambda: ops.linear.linear(given(ops, sample), weight))
    return weight


def assert_the_cpus_quality(ops, outputs):
    """`outputs(ops, calibrates, **flags)` loses as much as on a CPU, and under half the plain."""
    exact = outputs(CpuBackend("float32", 1), False)
    ours, cpus, plain = (
        np.square(outputs(*each, **INT4) - exact).mean()
        for each in [(ops, True), (CpuBackend("float32", 1), True), (reference, False)]
    )
    assert ours == pytest.approx(cpus, rel=0.2) and ours < 0.4 * plain


@pytest.mark.parametrize(("tokens", "width"), [(0, 64), (1, 64), (7, 192), on_gpu(999, 14336)])
def test_inputs_are_scaled_and_rotated(ops, tokens, width):
    random, (x, host) = np.random.default_rng(0), strided(ops, tokens, width)
    scales = random.normal(0, 0.1, (EXPERTS, width)).astype("bfloat16")
    ids = random.integers(-1, EXPERTS, TOP_K * tokens, np.int32)
    own, floats = ops.upload(scales), scales.astype(np.float32)
    assert_close(ops, rotate(ops.gpu, x, own), rotated(host * floats[0]))
    expected = rotated(host.repeat(TOP_K, 0) * floats[ids.clip(0)])
    assert_close(ops, rotate(ops.gpu, x, own, ops.upload(ids), TOP_K), expected)


@pytest.mark.parametrize("op", ["linear", "gated_linear", "logits", "grouped_linear"])
def test_a_linear_has_the_cpus_quality(half, op):
    def outputs(ops, calibrates, **flags):
        deferred = ops.defer_rounding(calibrates=calibrates)
        parts = [matrix(32, 128, seed) for seed in range(2)]
        if op == "grouped_linear":
            weight = ops.linear.pack_stack(2, [[part] for part in parts], **flags)
        else:
            weight = ops.linear.pack(parts, gated=op == "gated_linear", **flags)

        def run(x):
            x = np.stack([x, x[:, ::-1]], 1) if op == "grouped_linear" else x
            return getattr(ops.linear, op)(given(ops, x), weight, *[SILU] * (op == "gated_linear"))

        if deferred:
            round_for(deferred, partial(run, inputs(64, 128)))
        return taken(ops, run(inputs(64, 128, seed=1)))

    assert_the_cpus_quality(half, outputs)


@pytest.mark.parametrize("deterministic", [False, True])
def test_any_number_of_tokens(deterministic):
    """Each count takes another kernel. With `deterministic`, a row has the same bits in all."""
    ops = open_gpu(HALF, deterministic=deterministic)
    rows, columns = (1024, 4160) if HAS_GPU else (32, 192)
    weight = calibrated_linear(ops, [part := matrix(rows, columns)], inputs(32, columns))
    counts = [1, 2, 16, 17, 64, 300, 2100] if HAS_GPU else [1, 9 if deterministic else 260]
    x, firsts = inputs(counts[-1], columns, seed=1), set()
    expected = x @ floats_of(ops, weight).T + part.bias
    for count in counts:
        assert_close(
            ops, y := ops.linear.linear(given(ops, x[:count]), weight), expected[:count], 2
        )
        firsts.add(taken(ops, y)[0].tobytes())
    assert len(firsts) == 1 or not deterministic


def test_no_input_of_float16_overflows():
    """The worst row has the largest value in every column, with the sign of that one's scale."""
    ops, part = open_gpu("float16"), readable(matrix(32, 128).values / 16)
    weight = calibrated_linear(ops, [part], inputs(32, 128))
    x = 65504 * weight.input_scales.float().sign().cpu().numpy()
    assert_close(ops, ops.linear.linear(given(ops, x), weight), x @ floats_of(ops, weight).T, 2)


def test_other_matrices_are_rounded_at_once_and_not_rotated(half):
    deferred = half.defer_rounding(calibrates=True)
    others = [(matrix(32, 96), "int4"), (matrix(32, 64), "int8"), (Dense(np.eye(64)), "int4")]
    for part, scheme in others:
        weight, x = half.linear.pack([part], quantization=scheme), inputs(2, part.shape[1])
        expected = reference.linear.linear(x, reference.linear.pack([part], quantization=scheme))
        assert_close(half, half.linear.linear(given(half, x), weight), expected)
    assert not deferred.targets and half.defer_rounding(calibrates=False) is None


def test_a_sample_that_does_not_fit(half, monkeypatch):
    def run_sample():
        raise torch.OutOfMemoryError

    monkeypatch.setattr("torch.cuda.memory_allocated", lambda _: 2**30)
    with pytest.raises(SettingsError, match=r"is full after 1\.0 GiB"):
        round_for(half.defer_rounding(calibrates=True), run_sample)


class Experts:
    """A layer of experts on `ops`, which is rounded for a sample if it `calibrates`."""

    def __init__(self, ops, calibrates, activation=SILU, hidden=128, inner=64, **flags):
        self.ops, self.activation, self.hidden = ops, activation, hidden
        deferred, self.gated = ops.defer_rounding(calibrates=calibrates), activation != RELU2
        self.parts = (
            [
                [matrix(inner, hidden, 2 * e + i) for i in range(1 + self.gated)]
                for e in range(EXPERTS)
            ],
            [[matrix(hidden, inner, 9 + e)] for e in range(EXPERTS)],
        )
        self.stacks = self._pack(ops, self.parts, **flags)
        if deferred:
            round_for(deferred, partial(self.run, 48, seed=0))

    def _pack(self, ops, parts, **flags):
        pack = partial(ops.moe.pack_experts, EXPERTS, **flags)
        return pack(parts[0], gated=self.gated), pack(parts[1])

    def run(self, tokens, seed=1, ops=None, stacks=None):
        ops, random = ops or self.ops, np.random.default_rng(seed)
        ids = random.permuted(np.tile(np.arange(EXPERTS, dtype=np.int32), (tokens, 1)), axis=1)
        ids[::5, 1] = -1
        routes = ops.upload(random.random((tokens, TOP_K), "f4")), ops.upload(ids[:, :TOP_K])
        x = given(ops, inputs(tokens, self.hidden, seed))
        return ops.moe.experts(x, *stacks or self.stacks, *routes, self.activation)

    def check(self, tokens):
        """Compare with the reference, on the floats that the rounded experts stand for."""

        def floats(stack, index, parts):
            values = floats_of(self.ops, stack.one(index))
            return list(map(Dense, np.split(values, len(parts)), (it.bias for it in parts)))

        pairs = zip(self.stacks, self.parts, strict=True)
        parts = [[floats(stack, *each) for each in enumerate(own)] for stack, own in pairs]
        expected = self.run(tokens, ops=reference, stacks=self._pack(reference, parts))
        assert_close(self.ops, self.run(tokens), expected, slack=4)


@pytest.mark.parametrize("activation", [SILU, RELU2], ids=["gated", "relu2"])
def test_experts_have_the_cpus_quality(half, activation):
    def outputs(ops, calibrates, **flags):
        return taken(ops, Experts(ops, calibrates, activation, **flags).run(48))

    assert_the_cpus_quality(half, outputs)


def test_experts_on_the_host_have_the_cpus_quality():
    def outputs(ops, calibrates, **flags):
        return taken(ops, Experts(ops, calibrates, **flags).run(48))

    assert_the_cpus_quality(open_gpu(HALF, host=CpuBackend("float32", 1)), outputs)


@pytest.mark.parametrize("deterministic", [False, on_gpu(True)])
@pytest.mark.parametrize(
    ("hidden", "inner"), [(64, 32), on_gpu(96, 64), on_gpu(192, 320), on_gpu(2048, 768)]
)
def test_experts_for_any_number_of_tokens(hidden, inner, deterministic):
    """Only one of the two stacks is rotated, if the other's width is no multiple of 64."""
    layer = Experts(open_gpu(HALF, deterministic=deterministic), True, SILU, hidden, inner, **INT4)
    for tokens in (1, 2, 5, 40, 700) if HAS_GPU else (1, 5):
        layer.check(tokens)


def _product(gpu, x, weight, expert, epilogue):
    y = x.float() @ expand(gpu, weight.one(expert), x.dtype).float().T + weight.bias[expert]
    gate, up = y.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up if epilogue.activation else y


def _plain_gemv(gpu, x, weight, out, tile, epilogue, routes):
    experts, gains, _ = routes
    ids, gains = experts.flatten().tolist(), torch.ones(experts.shape) if gains is None else gains
    terms = torch.zeros(len(ids), out.shape[1])
    for pair, expert in enumerate(ids):
        if expert >= 0:
            terms[pair] = _product(gpu, x[pair // (len(ids) // len(x))], weight, expert, epilogue)
    out[...] = (terms * gains.view(-1, 1)).view(len(out), -1, out.shape[1]).sum(1)


def _plain_gemm(gpu, x, x_scales, weight, out, tile, epilogue, table, order=None):
    for index, (expert, begin, end) in enumerate(table.tolist()):
        rows = torch.arange(min(max(end - begin, 0), tile.tokens))
        own = index * tile.tokens + rows
        y = _product(gpu, x[own, : weight.columns], weight, expert, epilogue)
        out[own if order is None else order[begin + rows]] = y.to(out.dtype)


@pytest.mark.parametrize(
    ("kernel", "tokens", "terms"),
    [("hopper_gemv", 2, 16), ("hopper_gemv", 2, 1), ("hopper_gemm", 30, 16)],
)
@pytest.mark.skipif(HAS_GPU, reason="a GPU runs the kernels themselves")
def test_what_hoppers_kernels_are_given(half, monkeypatch, kernel, tokens, terms):
    """The interpreter cannot run Gluon, so PyTorch reads the rows that those kernels would."""
    layer, tile = Experts(half, True, hidden=64, **INT4), tuning.Tile(16, 128, 128)
    rule = dispatch.Rule(set(), set(), range(0), kernel, lambda *_: tile)
    monkeypatch.setattr(moe, "choose_expert_kernel", lambda *_: (rule, [tile, tile]))
    monkeypatch.setattr(moe, "MOST_GEMV_TERMS", terms)
    monkeypatch.setattr(hopper_gemv, "multiply", _plain_gemv)
    monkeypatch.setattr(hopper_gemm, "_multiply", _plain_gemm)
    layer.check(tokens)

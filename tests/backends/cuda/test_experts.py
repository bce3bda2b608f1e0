"""Routing and fused experts, against the reference back end."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.cuda.weights import BASIC, PORTABLE, gate_and_up, random_weight
from tests.support.gpu import assert_close, needs_gpu, normal, on_gpu, strided
from whimbrel.backends.cuda.moe.grouping import compact_tiles
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.ops.activation import RELU2, SILU
from whimbrel.ops.moe import Routing

reference = ReferenceBackend()


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("tokens", "count", "top_k"), [(0, 8, 2), (3, 6, 6), (4, 40, 3), (2, 128, 8)]
)
def test_route(half, tokens, count, top_k, normalize):
    logits = (
        np.random.default_rng(0).integers(-9, 9, (tokens, count)).astype(np.float32) / 4
    )  # ties
    routing = Routing(top_k, normalize)
    weights, ids = (half.read(tensor)() for tensor in half.moe.route(half.upload(logits), routing))
    expected_weights, expected_ids = reference.moe.route(logits, routing)
    np.testing.assert_array_equal(ids, expected_ids, strict=True)
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-5)


BIAS = np.linspace(-0.3, 0.3, 15, dtype=np.float32)
TABLE = np.arange(15, dtype=np.int32).reshape(5, 3)[::-1]


@pytest.mark.parametrize(
    "routing",
    [
        Routing(3, False, scale=16.0, groups=5, kept_groups=2),
        Routing(3, True, "sigmoid", 2.5, groups=3, kept_groups=2, bias=BIAS),
        Routing(1, False, "sigmoid"),
        Routing(3, True, "sqrtsoftplus", 1.5, bias=BIAS),
        Routing(3, False, "sqrtsoftplus", table=TABLE),
    ],
)
def test_other_routers(half, routing):
    random = np.random.default_rng(0)
    logits = random.normal(-2, 4, (12, 15)).astype(np.float32)
    tokens = random.integers(5, size=12, dtype=np.int32)
    arrays = {name: value for name, value in vars(routing).items() if isinstance(value, np.ndarray)}
    on_device = replace(routing, **{name: half.upload(value) for name, value in arrays.items()})
    weights, ids = half.moe.route(half.upload(logits), on_device, half.upload(tokens))
    expected_weights, expected_ids = reference.moe.route(logits, routing, tokens)
    np.testing.assert_array_equal(half.read(ids)(), expected_ids)
    np.testing.assert_allclose(half.read(weights)(), expected_weights, rtol=1e-5)


def test_a_row_of_nan_is_routed_to_experts_that_exist(half):
    _, ids = half.moe.route(half.upload(np.full((1, 6), np.nan, np.float32)), Routing(3, True))
    assert half.read(ids)().tolist() == [[0, 1, 2]]


def check_experts(ops, name, tokens, count=4, top_k=2, hidden=64, inner=32, slack=3, gated=True):
    gate_up = [
        gate_and_up(name, inner, hidden, seed, bias=True)[: 1 + gated] for seed in range(count)
    ]
    down = [[random_weight(name, hidden, inner, seed, bias=True)] for seed in range(count)]
    random = np.random.default_rng(0)
    # Expert 0 is crowded, expert 1 is idle, and some slots are empty.
    ids = random.choice([-1, 0, 0, 0, *range(2, count)], (tokens, top_k)).astype(np.int32)
    ids[:1] = [-1, *range(count - top_k + 1, count)]
    weights = random.random((tokens, top_k), np.float32)

    def run(ops, x, shared):
        stacks = (
            ops.moe.pack_experts(count, gate_up, gated=gated),
            ops.moe.pack_experts(count, down),
        )
        routes = ops.upload(weights), ops.upload(ids)
        return ops.moe.experts(x, *stacks, *routes, SILU if gated else RELU2, shared)

    (x, host), shared = strided(ops, tokens, hidden), strided(ops, tokens, hidden, seed=1)
    shared = shared if tokens % 2 else (None, None)
    assert_close(ops, run(ops, x, shared[0]), run(reference, host, shared[1]), slack)


@pytest.mark.parametrize("name", [*BASIC, *PORTABLE, "int4-shuffled", "int8-asymmetric"])
def test_format(half, name):
    check_experts(half, name, 5)


@pytest.mark.parametrize("tokens", [0, 1, 2, 24, on_gpu(700)])
def test_token_counts(ops, tokens):
    check_experts(ops, "dense", tokens)


@needs_gpu
@pytest.mark.parametrize(("tokens", "top_k", "inner"), [(1, 10, 512), (2, 6, 1408), (1, 22, 2688)])
@pytest.mark.parametrize("name", ["int4", "fp8-block"])
def test_few_tokens_of_any_number_of_experts(half, name, tokens, top_k, inner):
    check_experts(half, name, tokens, top_k + 2, top_k, hidden=200, inner=inner)


@pytest.mark.parametrize(("tokens", "top_k", "inner"), [(1, 3, 520), (2, 16, 136), (1, 17, 24)])
def test_few_tokens_of_any_number_of_dense_experts(half, tokens, top_k, inner):
    check_experts(half, "dense", tokens, top_k + 2, top_k, hidden=6, inner=inner)


@needs_gpu
@pytest.mark.parametrize("name", ["dense", "int4", "fp8-block"])
def test_experts_wait_for_a_slow_router(half, name):
    """Their second product starts early, and must not read the ids of the step before."""
    moe, seeds = half.moe, range(8)
    gate_up = moe.pack_experts(8, [gate_and_up(name, 128, 256, seed) for seed in seeds], gated=True)
    down = moe.pack_experts(8, [[random_weight(name, 256, 128, seed)] for seed in seeds])
    router = half.linear.pack([random_weight("dense", 8, 2**15)])
    rows = normal(half, 20, 2**15)[0]

    def step(x, between=lambda: None):
        routes = moe.route(half.linear.logits(x, router), Routing(2, True))
        between()
        return moe.experts(x[:, :256], gate_up, down, *routes, SILU)

    expected = [step(row[None], half.synchronize) for row in rows]
    x = rows[:1].clone()
    replay = half.record(lambda: step(x))
    for row, own in zip(rows, expected, strict=True):
        x.copy_(row)
        assert replay().equal(own)


@pytest.mark.parametrize("tokens", [1, 5, on_gpu(400)])
@pytest.mark.parametrize("name", BASIC)
def test_experts_without_a_gate(half, name, tokens):
    """As in Nemotron 3 Nano, their width is an odd multiple of 64."""
    slack = 30 if "fp8" in name else 6
    check_experts(half, name, tokens, hidden=256, inner=192, slack=slack, gated=False)


@needs_gpu
@pytest.mark.parametrize("name", [*BASIC, *PORTABLE])
def test_format_with_many_tokens(half, name):
    """FP8 rounds its inputs here, which `test_sweep` follows exactly."""
    check_experts(half, name, 150, hidden=256, inner=128, slack=15 if "fp8" in name else 3)


@pytest.mark.parametrize("count", [1, 7, 2100])
def test_empty_tiles_move_to_the_end(half, count):
    tiles = np.random.default_rng(0).integers(0, 50, (count, 3), np.int32)
    has_pairs = tiles[:, 1] < tiles[:, 2]
    expected = np.concatenate([tiles[has_pairs], tiles[~has_pairs][::-1]])
    np.testing.assert_array_equal(
        half.read(compact_tiles(half.gpu, half.upload(tiles)))(), expected
    )

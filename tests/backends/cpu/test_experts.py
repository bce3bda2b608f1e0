import numpy as np
import pytest

from tests.support.kernels import activations, assert_close, assert_same_bits, backends
from tests.support.weights import random_weight
from whimbrel.backends.cpu import CpuBackend
from whimbrel.ops.activation import SILU
from whimbrel.ops.moe import Routing

EXPERTS, HIDDEN, INNER = 5, 96, 160


def stacks(rng, name, ordered=False):
    def expert(count, rows, columns):
        order = {"input_order": rng.permutation(columns).astype(np.int32)} if ordered else {}
        return [random_weight(name, rng, rows, columns, bias=True, **order) for _ in range(count)]

    gate_up = [expert(2, INNER, HIDDEN) for _ in range(EXPERTS)]
    down = [expert(1, HIDDEN, INNER) for _ in range(EXPERTS)]
    return lambda ops, gated=True: (
        ops.moe.pack_experts(EXPERTS, gate_up, gated=gated),
        ops.moe.pack_experts(EXPERTS, down),
    )


def routes(rng, tokens):
    """Expert 0 gets most rows, 3 gets one, 4 gets none, and some slots are empty."""
    ids = rng.choice([-1, 0, 1, 2], (tokens, 3), p=[0.1, 0.75, 0.12, 0.03]).astype(np.int32)
    ids[0], ids[1] = (3, 1, 0), -1
    return rng.uniform(0, 1, ids.shape).astype(np.float32), ids


@pytest.mark.parametrize("name", ["int4-64", "int8-64-symmetric", "bfloat16", "fp8-128", "mxfp4"])
@pytest.mark.parametrize("ordered", [False, True])
def test_exact_mode_matches_the_reference(isa, rng, name, ordered):
    if ordered and not name.startswith("int"):
        pytest.skip("only grouped integers have an input order")
    cpu, reference = backends(isa, "float32")
    pack, x, shared = stacks(rng, name, ordered), *activations(rng, 2, 12, HIDDEN)
    arguments = *routes(rng, 12), SILU, shared
    expected = reference.moe.experts(x, *pack(reference), *arguments)
    assert_close(cpu.moe.experts(x, *pack(cpu), *arguments), expected)


@pytest.mark.parametrize("name", ["int4-64", "int8-64-symmetric", "mxfp4"])
def test_integer_experts_follow_the_formula(isa, rng, name):
    """The oracle is our own `linear`, since a last bit of `h` could tip its rounding to int8."""
    cpu = CpuBackend("bfloat16", 2, isa)
    gate_up = [[random_weight(name, rng, INNER, HIDDEN) for _ in "gu"] for _ in range(EXPERTS)]
    down = [[random_weight(name, rng, HIDDEN, INNER)] for _ in range(EXPERTS)]
    x, (weights, ids) = activations(rng, 12, HIDDEN), routes(rng, 12)
    expected = np.zeros_like(x)
    for expert in range(EXPERTS):
        inner = cpu.linear.gated_linear(x, cpu.linear.pack(gate_up[expert], gated=True), SILU)
        share = (weights * (ids == expert)).sum(axis=1, keepdims=True)
        expected += share * cpu.linear.linear(inner, cpu.linear.pack(down[expert]))
    for gated in (True, False):
        packed = (
            cpu.moe.pack_experts(EXPERTS, gate_up, gated=gated),
            cpu.moe.pack_experts(EXPERTS, down),
        )
        assert_close(cpu.moe.experts(x, *packed, weights, ids, SILU), expected)


@pytest.mark.parametrize("name", ["int4-64", "bfloat16"])
def test_a_token_gets_the_same_bits_in_any_batch(isa, rng, name):
    cpu = CpuBackend("bfloat16", 3, isa)
    packed, x, (weights, ids) = (
        stacks(rng, name)(cpu),
        activations(rng, 125, HIDDEN),
        routes(rng, 125),
    )
    assert (ids == 0).sum() > 256  # more than one segment
    whole = cpu.moe.experts(x, *packed, weights, ids, SILU)
    assert not whole[1].any()
    for rows in (slice(0), slice(1), slice(1, 2), slice(120, 125)):
        part = cpu.moe.experts(x[rows], *packed, weights[rows], ids[rows], SILU)
        assert_same_bits(part, whole[rows])


@pytest.mark.parametrize("normalize", [False, True])
def test_routing(isa, rng, normalize):
    cpu, reference = backends(isa)
    logits = np.round(activations(rng, 40, 19) * 2)  # with many ties
    (weights, ids), expected = (
        ops.moe.route(logits, Routing(4, normalize)) for ops in (cpu, reference)
    )
    assert_close(weights, expected[0])
    np.testing.assert_array_equal(ids, expected[1])


def test_bad_arguments_raise(rng):
    cpu = CpuBackend("bfloat16", 2)
    (gate_up, down), x = stacks(rng, "int4-64")(cpu), activations(rng, 4, HIDDEN)
    weights, ids = routes(rng, 4)
    for bad in (-2, EXPERTS):
        with pytest.raises(ValueError, match=f"expert id {bad} is outside"):
            cpu.moe.experts(x, gate_up, down, weights, np.full_like(ids, bad), SILU)
    with pytest.raises(ValueError, match="topk_weights"):
        cpu.moe.experts(x, gate_up, down, weights[:, :2], ids, SILU)
    with pytest.raises(ValueError, match="second stack"):
        cpu.moe.experts(x, down, down, weights, ids, SILU)
    with pytest.raises(ValueError, match="top_k"):
        cpu.moe.route(x, Routing(HIDDEN + 1, True))

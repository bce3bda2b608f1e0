"""Norms, replay, the pool and the choice of instruction set."""

import os
import time
from functools import partial

import numpy as np
import pytest

from tests.support.kernels import activations, assert_close, assert_same_bits, backends
from tests.support.weights import random_weight
from whimbrel.backends.cpu import CpuBackend, instruction_set, instruction_sets
from whimbrel.core.errors import SettingsError
from whimbrel.ops.activation import SILU
from whimbrel.ops.moe import Routing
from whimbrel.ops.norm import Norm


def test_the_expected_isas_are_under_test():
    """CI names the instruction sets, so that a build or an emulator that lacks one fails."""
    expected = os.environ.get("EXPECTED_ISAS", "portable").split()
    assert set(expected) <= set(instruction_sets())


@pytest.mark.parametrize(("rows", "width"), [(0, 16), (1, 7), (40, 576)])
def test_norms(isa, rng, rows, width):
    cpu, reference = backends(isa)
    x, norm = activations(rng, rows, width + 3)[:, 3:], Norm(activations(rng, width), 1e-2)
    assert_close(cpu.norm.rms_norm(x, norm), reference.norm.rms_norm(x, norm))
    residual = activations(rng, rows, width)
    expected = residual.copy()
    assert_close(
        cpu.norm.add_rms_norm(x, residual, norm, 0.3),
        reference.norm.add_rms_norm(x, expected, norm, 0.3),
    )
    assert_close(residual, expected)
    with pytest.raises(ValueError, match="norm's weight"):
        cpu.norm.rms_norm(x, Norm(activations(rng, width + 1), 1e-2))


def small_model(cpu, rng):
    table = cpu.linear.pack([random_weight("int8-128", rng, 50, 64)])
    router = cpu.linear.pack([random_weight("bfloat16", rng, 4, 64)])
    gate_up = [[random_weight("int4-64", rng, 64, 64) for _ in "gu"] for _ in range(4)]
    down = [[random_weight("int4-64", rng, 64, 64)] for _ in range(4)]
    stacks = cpu.moe.pack_experts(4, gate_up, gated=True), cpu.moe.pack_experts(4, down)
    norm, rows = Norm(activations(rng, 64), 1e-5), np.array([2, 0], np.int32)

    def forward(tokens):
        residual = cpu.linear.embed(tokens, table)
        x = cpu.norm.rms_norm(residual, norm)
        for _ in range(3):
            routes = cpu.moe.route(cpu.linear.logits(x, router), Routing(2, True))
            x = cpu.norm.add_rms_norm(cpu.moe.experts(x, *stacks, *routes, SILU), residual, norm)
        return cpu.linear.logits(cpu.tensor.take_rows(x, rows), table)

    return forward


def test_replay_follows_its_buffers_and_equals_eager(isa, rng):
    cpu = CpuBackend("bfloat16", 3, isa)
    forward, tokens = small_model(cpu, rng), np.full(3, -5, np.int32)
    replay = cpu.record(lambda: forward(tokens))  # runs nothing, or the ids would be refused
    for _ in range(4):
        tokens[:] = rng.integers(0, 50, 3)
        expected = forward(tokens).copy()
        assert_same_bits(replay(), expected)
    tokens[1] = 50
    with pytest.raises(ValueError, match="token id 50"):
        replay()


def test_recordings_share_their_memory(rng):
    cpu = CpuBackend("bfloat16", 1)
    forward, steps = small_model(cpu, rng), [np.arange(3 + i, dtype=np.int32) for i in range(9)]
    replays = [cpu.record(partial(forward, tokens)) for tokens in steps]
    for replay, tokens in zip(replays, steps, strict=True):
        assert_same_bits(replay(), forward(tokens))
    assert len({replay().ctypes.data for replay in replays}) < 4


def test_pool_survives_crowding_sleep_errors_and_stopping(rng):
    cpu = CpuBackend("bfloat16", 7)
    forward, tokens = small_model(cpu, rng), rng.integers(0, 50, 20, np.int32)
    expected = forward(tokens).copy()
    for attempt in range(12):
        time.sleep(0.005 * (attempt % 2))
        with pytest.raises(ValueError, match="token id"):
            forward(tokens + 50)
        assert_same_bits(forward(tokens), expected)
    cpu.close()
    assert_same_bits(forward(tokens), expected)


def test_the_variable_caps_the_isa(monkeypatch):
    for isa in instruction_sets():
        monkeypatch.setenv("WHIMBREL_ISA", isa)
        assert CpuBackend("bfloat16", 1).isa == isa
    monkeypatch.setenv("WHIMBREL_ISA", "amx")
    assert instruction_set() == instruction_sets()[-1]
    monkeypatch.setenv("WHIMBREL_ISA", "sse")
    with pytest.raises(SettingsError, match="WHIMBREL_ISA must be one of"):
        instruction_set()

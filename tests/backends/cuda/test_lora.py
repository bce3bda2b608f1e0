"""The LoRA kernels at the sizes where they split and loop, and in a graph."""

import numpy as np
import pytest

from tests.support.gpu import needs_gpu
from tests.support.latent import agree, given, host, numbers
from tests.support.lora import mixed_slots, random_stack, run_all
from whimbrel.ops.activation import SILU
from whimbrel.ops.weights import Dense


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [2, 33])
def test_a_block_takes_several_steps(half, tokens):
    agree(half, lambda ops: run_all(ops, tokens, (80, 16), 1100, 64))


@needs_gpu
@pytest.mark.parametrize(("tokens", "rank"), [(1, 16), (16, 16), (256, 16), (1100, 16), (16, 256)])
def test_the_real_sizes(half, tokens, rank):
    agree(half, lambda ops: run_all(ops, tokens, (4096, 1024, 1024), 14336, rank))


@needs_gpu
@pytest.mark.parametrize("tokens", [16, 64])
def test_a_graph_reads_the_slots_and_waits_for_its_inputs(half, tokens):
    ops, width = half, 2048
    weight = ops.linear.pack([Dense((numbers(0, 2 * width, width) / 45).astype(ops.dtype))])
    stack, slots = random_stack(ops, (width, width), width, 16), ops.zeros((tokens,), np.int32)
    first = given(ops, numbers(1, tokens, width))

    def step():
        x = first
        for _ in range(3):
            x = ops.lora.add_and_gate(x, stack, slots, ops.linear.linear(x, weight), SILU)
        return x

    replay = ops.record(step)
    for chosen in mixed_slots(tokens), np.full(tokens, -1, np.int32), mixed_slots(tokens)[::-1]:
        ops.write(slots, chosen)
        np.testing.assert_array_equal(host(ops, replay()).astype("f4"), host(ops, step()))

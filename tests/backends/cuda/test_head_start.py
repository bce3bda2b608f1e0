"""What products for a few tokens load before their inputs exist."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from tests.backends.cuda.sweep import H100
from tests.backends.cuda.test_linear import check_products
from tests.backends.cuda.weights import gate_and_up
from tests.support.gpu import HostOnlyBackend, needs_gpu
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.kernels.head_start import PIECE_BYTES
from whimbrel.backends.cuda.packing import Matrix
from whimbrel.ops.activation import SILU

SIZES = 64, 576, 1024, 1536, 2880, 4096, 14_336, 53_248


@pytest.fixture
def head_starts(monkeypatch):
    """A function that yields the bytes of dense matrices of many shapes, and their head starts."""
    launches = []
    monkeypatch.setattr(Gpu, "_run", lambda _, *launch, **__: launches.append(launch))

    def head_starts(gpu):
        linear = HostOnlyBackend("bfloat16", gpu=gpu).linear
        for rows, columns, tokens in product(SIZES, SIZES, (1, 4)):
            values, x = (gpu.empty(n, columns, dtype=torch.bfloat16) for n in (rows, tokens))
            weight = Matrix("dense", columns, values[None])
            linear.linear(x, weight)
            linear.gated_linear(x, weight, SILU)
            for kernel, grid, *_, last in launches:
                if kernel.fn.__name__ != "gemm":
                    head = getattr(last, "head", last)
                    yield values.nbytes, replace(head, blocks=min(head.blocks, grid[0]))
            launches.clear()

    return head_starts


def test_no_more_is_prefetched_than_a_matrix_holds(head_starts):
    shares = [it.blocks * it.pieces * PIECE_BYTES.value / size for size, it in head_starts(H100)]
    assert 0.9 < max(shares) <= 1


def test_no_block_waits_for_long(head_starts):
    waits = [it.blocks * max(it.pieces, 1) * it.interval * 1e-12 for _, it in head_starts(H100)]
    assert 5e-6 < max(waits) < 10e-6


@pytest.mark.parametrize("change", [{"sm": 89}, {"bandwidth": 0}])
def test_no_turns_without_dependent_launches_or_a_known_bandwidth(head_starts, change):
    assert {it.blocks for _, it in head_starts(replace(H100, **change))} == {0}


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [
        ("dense", 1530, 2048),
        ("dense", 4100, 2048),
        ("dense", 1020, 8200),
        ("int4", 8200, 4096),
        ("int4", 4100, 8192),
        ("fp8-block", 2048, 2048),
    ],
)
def test_a_matrix_large_enough_for_a_head_start(half, name, rows, columns, tokens):
    check_products(half, gate_and_up(name, rows, columns), tokens)

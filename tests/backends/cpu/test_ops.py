"""Every op against the reference. The indexer has further tests in tests/kernels."""

import pytest

from tests.support import latent, op_suite
from tests.support.kernels import assert_same_bits, backends
from whimbrel.backends.cpu import CpuBackend


@pytest.fixture
def ops(isa):
    return CpuBackend("float32", 2, isa)


class TestAgainstTheReference(op_suite.Suite):
    pass


@pytest.mark.parametrize("count", [None, 300])
def test_bits_depend_on_neither_the_batch_nor_threads(isa, count):
    alone, crowd = (backends(isa, threads=threads)[0] for threads in (1, 3))
    case = latent.Attention(heads=5, plain=16, rotary=8, dtype="bfloat16", count=count)
    whole = case.run(alone, [(560, 14)])
    for first in (560, 571):
        assert_same_bits(case.run(crowd, [(first, 3)]), whole[first - 560 :][:3])

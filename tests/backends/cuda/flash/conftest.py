"""With a GPU these tests run FlashInfer itself, and without one, its stand-in."""

import sys
from collections import Counter
from dataclasses import replace
from functools import wraps

import pytest

from tests.backends.cuda.flash import stand_in
from tests.backends.cuda.flash.graph import KernelGraph
from tests.backends.pytorch.conftest import one_thread  # noqa: F401
from tests.support.gpu import HALF, HAS_GPU, open_gpu


@pytest.fixture(autouse=True)
def flashinfer(monkeypatch):
    if HAS_GPU:
        return pytest.importorskip("flashinfer")
    monkeypatch.setitem(sys.modules, "flashinfer", stand_in)
    KernelGraph.install(monkeypatch)
    return stand_in


@pytest.fixture
def calls(flashinfer, monkeypatch):
    """Counts the host's calls of the wrappers' methods, by name."""
    counts = Counter()

    def counted(method):
        @wraps(method)
        def call(*args, **keywords):
            counts[method.__name__] += 1
            return method(*args, **keywords)

        return call

    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper
    for wrapper in paged, flashinfer.mla.BatchMLAPagedAttentionWrapper:
        for name in "__init__", "plan", "run":
            monkeypatch.setattr(wrapper, name, counted(getattr(wrapper, name)))
    return counts


@pytest.fixture
def flash():
    """The back end. The stand-in is used as on Hopper, where both kinds of kernel serve."""
    ops = open_gpu(HALF, "flashinfer")
    if not HAS_GPU:
        planner = ops.attention.planner
        planner.has_fa3, planner.gpu = True, replace(ops.gpu, processors=stand_in.PROCESSORS)
    return ops

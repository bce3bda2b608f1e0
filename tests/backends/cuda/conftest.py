import gc

import numpy as np
import pytest
import torch

from tests.support.gpu import DTYPES, HALF, HAS_GPU, open_gpu
from whimbrel.backends.cpu import CpuBackend


@pytest.fixture(params=DTYPES)
def ops(request):
    return open_gpu(request.param)


@pytest.fixture
def half():
    return open_gpu(HALF)


@pytest.fixture
def interpreter_as_gpu(monkeypatch):
    def open_interpreter(settings, dtype, _):
        host = CpuBackend(dtype) if settings.cpu_experts else None
        return open_gpu(dtype, settings.attention_backend, host, settings.deterministic)

    if not HAS_GPU:
        monkeypatch.setattr("whimbrel.loader.device._open_gpu", open_interpreter)
        monkeypatch.setattr("whimbrel.loader.sample._TOKENS", 96)  # or int4 would take minutes
        monkeypatch.setattr("whimbrel.loader.sample._LONGEST", 48)


@pytest.fixture(autouse=True)
def memory_is_returned():
    """Many workers share the GPU, and PyTorch would keep the pools of dropped graphs."""
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2**31:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def infinities_are_ordinary():
    """In the interpreter NumPy does the kernels' arithmetic, and would warn of them."""
    with np.errstate(all="ignore"):
        yield

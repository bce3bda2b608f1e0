import sys
from importlib.util import find_spec

import pytest
import torch

from tests.backends.npu import stand_in
from tests.backends.pytorch.conftest import one_thread  # noqa: F401

HAS_NPU = find_spec("torch_npu") is not None
needs_stand_in = pytest.mark.skipif(HAS_NPU, reason="it looks into the stand-in for torch_npu")


@pytest.fixture
def npu(monkeypatch):
    """Without `torch_npu`, make `--device npu` run on the CPU, with the stand-in for it."""
    if HAS_NPU:
        return
    cpu = torch.device("cpu")
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)
    monkeypatch.setattr("whimbrel.backends.pytorch.backend.usable_device", lambda _: cpu)
    stand_in.calls.clear()

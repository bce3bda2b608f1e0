"""Every test runs on NumPy arrays, and on tensors for a GPU or for Triton's interpreter."""

import numpy as np
import pytest
import torch

from tests.support.gpu import HAS_GPU, open_gpu
from whimbrel.kernels import tensors


class Device:
    def __init__(self, name):
        self.name, self.is_slow = name, name == "interpreter"

    def __call__(self, given):
        """Arrays, also within tuples, as this device's tensors."""
        if isinstance(given, tuple):
            return tuple(map(self, given))
        if self.name == "numpy" or not isinstance(given, np.ndarray):
            return given
        bits = torch.from_numpy(given.view(f"i{given.itemsize}").copy())
        return bits.view(getattr(torch, given.dtype.name)).to(
            "cuda" if self.name == "gpu" else "cpu"
        )

    def run(self, kernel, *arguments, **options):
        return self.back(kernel(*self(arguments), **{k: self(v) for k, v in options.items()}))

    def back(self, result):
        if isinstance(result, tuple):
            return tuple(map(self.back, result))
        assert result is None or isinstance(result, np.ndarray) == (self.name == "numpy")
        return None if result is None else tensors.to_numpy(result)


@pytest.fixture(
    params=["numpy", "gpu" if HAS_GPU else pytest.param("interpreter", marks=pytest.mark.slow)]
)
def device(request, monkeypatch):
    if request.param == "interpreter":
        ops = open_gpu("float16")
        monkeypatch.setattr(tensors, "_backend", lambda *_: ops)
        monkeypatch.setattr(torch.cuda, "device", lambda _: np.errstate(all="ignore"))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(
            tensors.Device, "on_gpu", property(lambda _: True, lambda *_: None), False
        )
    return Device(request.param)


@pytest.fixture
def on_cpu_tensors():
    return Device("torch")

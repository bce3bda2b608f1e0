"""CUDA graphs on the CPU, so that the GPU back end's own code records and replays there."""

from functools import partial
from types import SimpleNamespace

import torch

from tests.backends.pytorch.watching import Graph
from tests.support.gpu import HostOnlyBackend
from whimbrel.backends.cuda import CudaBackend
from whimbrel.backends.cuda.gpu import Gpu


class KernelGraph(Graph):
    """A graph that captures kernels too: Triton's, and those of the stand-in for FlashInfer."""

    _latest = None

    @classmethod
    def install(cls, monkeypatch):
        super().install(monkeypatch)
        run = Gpu._run
        monkeypatch.setattr(Gpu, "_run", lambda *args, **options: cls.launch(run, *args, **options))
        monkeypatch.setattr(HostOnlyBackend, "record", CudaBackend.record)
        monkeypatch.setattr("whimbrel.backends.cuda.backend._borrowed", lambda tensors: tensors)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
        stream = SimpleNamespace(synchronize=lambda: None)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)

    @classmethod
    def launch(cls, kernel, *args, **options):
        if cls.is_capturing:
            cls._latest._calls.append((partial(kernel, *args, **options), (), {}, ()))
        else:
            kernel(*args, **options)

    def capture_begin(self, *args, **options):
        KernelGraph._latest = self
        super().capture_begin(*args, **options)

"""The back end for Ascend NPUs: the PyTorch back end, with `torch_npu`'s fused ops."""

from whimbrel.backends.npu.backend import NpuBackend

__all__ = ["NpuBackend"]

"""The ops on NVIDIA and AMD GPUs: Triton kernels, with PyTorch for memory, BLAS and graphs."""

from whimbrel.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]

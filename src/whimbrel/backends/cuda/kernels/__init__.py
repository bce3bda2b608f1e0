"""Kernels and parts of kernels that several op families share.

Every kernel, here or in a family, takes `SM`, the GPU's compute capability, from `Gpu.launch`.
Compile-time settings travel in frozen dataclasses, since Triton takes tuples apart.
"""

"""The GEMM and GEMV kernels."""

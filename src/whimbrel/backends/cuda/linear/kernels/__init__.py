"""The kernels of products with weights."""

"""The kernels of routing and routed experts."""

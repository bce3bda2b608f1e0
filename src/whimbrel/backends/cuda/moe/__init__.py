"""Routing and routed experts on a GPU: `ops` launches what `kernels` holds."""

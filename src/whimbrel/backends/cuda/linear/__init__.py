"""Products with weights on a GPU: `ops` launches what `kernels` holds."""

"""Attention over a paged KV cache on a GPU: `ops` launches what `kernels` holds."""

"""The indexer of sparse attention on a GPU: `ops` launches what `kernels` holds."""

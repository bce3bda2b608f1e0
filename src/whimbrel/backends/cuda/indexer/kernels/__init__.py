"""The kernels of the indexer of sparse attention."""

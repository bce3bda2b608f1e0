"""Sampling and logprobs on a GPU: `ops` launches what `kernels` holds."""

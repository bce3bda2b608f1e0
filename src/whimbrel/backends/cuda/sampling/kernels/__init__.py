"""The kernels of sampling and logprobs."""

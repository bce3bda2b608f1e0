"""The sampling classes, at the path from which vLLM's scripts import them."""

from whimbrel.core.sampling import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]

"""Reads a GGUF file under the tensor names and config keys of a Hugging Face checkpoint."""

from whimbrel.checkpoint.gguf.checkpoint import GgufCheckpoint

__all__ = ["GgufCheckpoint"]

"""Reads a GGUF file under the tensor names and config keys of a Hugging Face checkpoint."""

from whimbrel.checkpoint.gguf.checkpoint import GgufCheckpoint
from whimbrel.checkpoint.gguf.parts import fetch_header, open_header

__all__ = ["GgufCheckpoint", "fetch_header", "open_header"]

"""Speculative decoding: drafts several tokens cheaply, and verifies them all in one pass."""

from whimbrel.runner.speculation.loading import Speculation, load_speculation
from whimbrel.runner.speculation.speculator import Speculator

__all__ = ["Speculation", "Speculator", "load_speculation"]

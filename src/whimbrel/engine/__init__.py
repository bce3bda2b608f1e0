"""The step loop, and the constraints on a request's next token."""

from whimbrel.engine.engine import Engine

__all__ = ["Engine"]

"""The reference back end: each op in plain NumPy, which the other back ends are tested against."""

from whimbrel.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]

"""Moves pages between the device and the lower tiers of the prefix cache, between steps."""

from whimbrel.engine.transfers.transfers import Transfers

__all__ = ["Transfers"]

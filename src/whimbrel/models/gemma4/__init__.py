"""Gemma 4: its config, its layers and its decoder."""

from whimbrel.models.gemma4.config import Gemma4Config, Gemma4UnifiedConfig

__all__ = ["Gemma4Config", "Gemma4UnifiedConfig"]

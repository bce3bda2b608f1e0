"""Decodes and prepares audio for a model, and formats its transcripts."""

"""Runs the engine in a process of its own, and on several ranks."""

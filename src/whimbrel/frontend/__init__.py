"""Turns prompts into the engine's requests, and its outputs into text and events."""

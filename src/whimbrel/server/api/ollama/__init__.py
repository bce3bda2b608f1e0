"""Ollama's API: its requests, the adapters that answer them, and the routes that list models."""

"""Chooses a device, checks that the model fits, loads it and sizes its caches."""

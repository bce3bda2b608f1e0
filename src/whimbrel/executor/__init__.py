"""The engine loop, and the processes and ranks that it runs on."""

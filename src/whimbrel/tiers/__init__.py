"""The prefix cache below the device: pages as named bytes, in host memory and on disk."""

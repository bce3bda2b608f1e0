"""The ops in plain PyTorch, on any of its devices. Only this back end may be imported by another.

An accelerator's back end falls back on it a whole family at a time, by naming that family in its
constructor: `moe=TorchMoe(TorchContext(device, dtype, page_size, self.host_callback))`.
"""

from whimbrel.backends.pytorch.backend import TorchBackend

__all__ = ["TorchBackend"]

"""The CPU back end, which runs the C++ kernels in `csrc/`."""

from whimbrel.backends.cpu.backend import CpuBackend
from whimbrel.backends.cpu.isa import instruction_set, instruction_sets

__all__ = ["CpuBackend", "instruction_set", "instruction_sets"]

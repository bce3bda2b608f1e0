"""Gives freed memory back to the system. Only for our own processes, never a host program's."""

import ctypes

from whimbrel.core.memory import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's options


def limit_kept_memory() -> None:
    """Or glibc keeps up to 64 MiB at the end of each thread's heap, which no trim gives back."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, MIB)
        set_option(_M_TRIM_THRESHOLD, 2 * MIB)


def trim_heap() -> None:
    """Give back what Python and glibc have kept."""
    # This cache keeps names that extensions made for one call, and each pins an arena of 1 MiB.
    ctypes.pythonapi.PyType_ClearCache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

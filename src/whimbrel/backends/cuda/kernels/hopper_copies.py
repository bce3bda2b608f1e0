"""Asynchronous copies to shared memory, whose names differ between the versions of Gluon."""

from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

copy_block = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_elements = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

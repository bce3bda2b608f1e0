"""Asynchronous copies to shared memory, whose names differ between the versions of Gluon."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

copy_block = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_elements = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def buffers_for(source, COUNT: gl.constexpr):
    """Shared memory for so many blocks of a descriptor."""
    shape: gl.constexpr = [COUNT, source.block_shape[0], source.block_shape[1]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    """So many barriers, each of which flips after so many arrivals."""
    memory = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(COUNT):
        mbarrier.init(memory.index(each), count=ARRIVALS)
    return memory

"""Describes tensors to TMA, Hopper's engine for copies into shared memory."""

from functools import cache

from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def describe(tensor: Tensor, *block: int, swizzled: bool = False) -> TensorDescriptor:
    """A descriptor of a matrix that is copied in blocks. `wgmma` needs its operands `swizzled`."""
    return TensorDescriptor.from_tensor(tensor, list(block), _layout(tensor.itemsize, swizzled))


@cache
def _layout(itemsize: int, swizzled: bool) -> NVMMASharedLayout:
    return NVMMASharedLayout(128 if swizzled else 0, 8 * itemsize, rank=2)

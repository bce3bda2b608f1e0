"""What every PyTorch op family needs to know of the back end that holds it."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from whimbrel.ops.backend import PortableOps

SCRATCH_ELEMENTS = 2**25
"""Large ops work in pieces, so that no temporary has many more elements than this."""


@dataclass(frozen=True)
class TorchContext:
    """The device, type and page size with which the PyTorch op families run.

    Code that waits for values from the device runs in `host_callback`, and writes into a tensor
    that was allocated before. So every op can be part of a recording, such as a CUDA graph. Large
    tensors are passed as arguments, since a closure would keep their memory from other recordings.
    """

    device: torch.device
    dtype: torch.dtype  # of activations and float weights
    page_size: int
    host_callback: Callable[..., None] = operator.call


@dataclass
class TorchOps(PortableOps):
    """The base of the PyTorch op families. All but GEMMs compute in float32, and round once."""

    context: TorchContext

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.context.device)


def pieces(count: int, elements_each: int) -> Iterator[slice]:
    """Cut `range(count)` into slices that need at most `SCRATCH_ELEMENTS`, or hold one item."""
    step = max(SCRATCH_ELEMENTS // max(elements_each, 1), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))

"""What every PyTorch op family needs to know of the back end that holds it."""

import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from whimbrel.backends.pytorch.steps import Steps
from whimbrel.ops.backend import PortableOps, T
from whimbrel.ops.batch import Batch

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
    steps: Steps | None = None  # None if another back end runs the steps


@dataclass
class TorchOps(PortableOps):
    """The base of the PyTorch op families. Norms, RoPE and sums are computed in float32."""

    context: TorchContext

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.context.device)

    def once(self, batch: Batch, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, which depends only on `batch` and `key`, so that layers can share it."""
        return self.context.steps.once(batch, key, make) if self.context.steps else make()

    def call(self, work: Callable[..., object], *tensors: object, waits: bool) -> None:
        """Call `work`, as a host callback if it `waits` for values from the device."""
        (self.context.host_callback if waits else operator.call)(work, *tensors)


def pieces(count: int, elements_each: int) -> Iterator[slice]:
    """Cut `range(count)` into slices that need at most `SCRATCH_ELEMENTS`, or hold one item."""
    step = max(SCRATCH_ELEMENTS // max(elements_each, 1), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))

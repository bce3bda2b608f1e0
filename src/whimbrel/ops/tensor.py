"""Host arrays, device tensors, their element types, and the ops that move rows."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
"""A NumPy array, always in host memory."""

Tensor: TypeAlias = Any
"""A back end's own array. Outside it, one may read `.shape` and take slices, and nothing else."""

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_MAX = 448.0
FLOAT_TYPES = (np.dtype(np.float32), np.dtype(np.float16), BFLOAT16)


def on_host(values: Any) -> Array:
    """Return an array as it is, and a PyTorch tensor as an array."""
    if not isinstance(values, np.ndarray):
        torch, values = sys.modules["torch"], values.cpu()
        is_bfloat16 = values.dtype == torch.bfloat16
        values = values.view(torch.int16).numpy().view(BFLOAT16) if is_bfloat16 else values.numpy()
    return np.asarray(values)


class TensorOps(ABC):
    """Ops that allocate, copy, add and scale rows."""

    @abstractmethod
    def scratch(self, rows: int, width: int, dtype: DTypeLike | None = None) -> Tensor:
        """Allocate uninitialised `[rows, width]`, which lasts as long as an op's result does.

        `dtype` is float32, int32 or, by default, the type of activations.
        """

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Gather rows: `x[rows]`."""

    @abstractmethod
    def put_rows(self, x: Tensor, target: Tensor, rows: Tensor | None = None) -> None:
        """Scatter rows: `target[rows] = x`. Without `rows`, copy all of them in order."""

    @abstractmethod
    def add(self, x: Tensor, total: Tensor) -> None:
        """Add in place: `total += x`."""

    @abstractmethod
    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        """Multiply `[tokens, width]` by float32 `[tokens, 1]`."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Concatenate tensors `[tokens, width]` along their columns."""
        out, end = self.scratch(parts[0].shape[0], sum(part.shape[1] for part in parts)), 0
        for part in parts:
            start, end = end, end + part.shape[1]
            self.put_rows(part, out[:, start:end])
        return out

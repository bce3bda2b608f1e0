"""Checked access to one module's tensors, and the base class of quantised formats."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from whimbrel.checkpoint.formats import words
from whimbrel.checkpoint.sharding import Share
from whimbrel.checkpoint.tensor_files import TensorFiles
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import FLOAT_TYPES, Array
from whimbrel.ops.weights import Weight, is_group_size

WORDS = (np.int32, np.uint32)


@dataclass(frozen=True)
class StoredModule:
    """The tensors of one module, which are called its parts: `weight`, `scales` and so on."""

    tensors: TensorFiles
    name: str
    rows: int = 0
    columns: int = 0
    expert: tuple[int, int] | None = None  # index and count, if each part is a stack
    transposed: bool = False  # whether a float weight, or ModelOpt's, is `[columns, rows]`
    only: Share | None = None  # all that the caller needs

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def share_on(self, rows: int, columns: int) -> Share:
        """Return the shard to convert: `only` if it is aligned to these multiples, or else all."""
        if self.only and self.only.is_aligned(rows, columns):
            return self.only
        return Share(slice(0, self.rows), slice(0, self.columns))

    def path(self, part: str) -> str:
        """Return the tensor name of a part.

        transformers stores stacked experts as bare parameters: `down_proj`, `down_proj_scale_inv`.
        """
        if self.name in self.tensors or f"{self.name}_blocks" in self.tensors:
            if (modelopts := f"{self.name}_{part}") in self.tensors:
                return modelopts
            return self.name if part == "weight" else f"{self.name}_{part.removeprefix('weight_')}"
        return f"{self.name}.{part}" if self.name else part

    def has(self, part: str) -> bool:
        return self.path(part) in self.tensors

    def shape_of(self, part: str) -> tuple[int, ...]:
        return self.tensors.shape(self.path(part))[1 if self.expert else 0 :]

    def dtype_of(self, part: str) -> np.dtype[np.generic]:
        return self.tensors.dtype(self.path(part))

    def read(
        self, part: str, shape: tuple[int, ...], dtypes: Collection[DTypeLike] = FLOAT_TYPES
    ) -> Array:
        if self.expert:
            index, count = self.expert
            array = self.tensors.read(self.path(part), (count, *shape), index)
        else:
            array = self.tensors.read(self.path(part), shape)
        if array.dtype not in dtypes:
            needed = " or ".join(np.dtype(dtype).name for dtype in dtypes)
            raise self.error(part, f"is {array.dtype}, where {needed} is needed")
        return array

    def by_row(self, part: str, shape: tuple[int, int], dtypes: Collection[DTypeLike]) -> Array:
        """Read a part `[rows, n]`, which ModelOpt stores the other way round if the weight is."""
        if self.transposed and f"{self.name}_weight_scale" in self.tensors:
            return words.transpose(self.read(part, shape[::-1], dtypes))
        return self.read(part, shape, dtypes)

    def is_scalar(self, part: str) -> bool:
        return math.prod(self.shape_of(part)) == 1

    def scalar(self, part: str) -> np.float32:
        """Read a scale for the whole matrix. A stack has one for each expert, or one for all."""
        is_shared = math.prod(self.tensors.shape(self.path(part))) == 1
        module = replace(self, expert=None) if is_shared else self
        shape = module.shape_of(part) if self.is_scalar(part) else ()
        return np.float32(module.scales(part, shape).item())

    def skip(self, *parts: str) -> None:
        """Allow parts that the format does not need to go unread."""
        for part in parts:
            self.tensors.usage.skip(self.path(part))

    def scales(self, part: str, shape: tuple[int, ...]) -> Array:
        scales = self.read(part, shape)
        if not np.isfinite(scales).all():
            raise self.error(part, "holds a scale that is not finite")
        return scales

    def group_size(self, part: str, size: int) -> int:
        """Check a config's `group_size` against this module, and resolve -1 to the whole row."""
        size = self.columns if size == -1 else size
        if not is_group_size(size, self.columns):
            raise self.error(
                part, f"has group_size {size}; it must be -1, 16, 32, 64 or a multiple of 128"
            )
        if self.columns % size:
            raise self.error(part, f"has {self.columns} inputs: no multiple of group_size {size}")
        return size

    def error(self, part: str, problem: str) -> CheckpointError:
        return CheckpointError(f"tensor {self.path(part)} {problem}")


class Format(msgspec.Struct, frozen=True, kw_only=True):
    """A quantisation method. Its fields are the keys of `quantization_config` that it reads.

    A subclass refuses unsupported variants in `__post_init__`.
    """

    @property
    def least_bits(self) -> int:
        """The width of the narrowest weights that these settings describe."""
        return 4

    def read(self, module: StoredModule) -> Weight | None:
        """Read the module's weight, or return `None` if it was left in float."""
        raise NotImplementedError


def require(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        listed = " or ".join(map(repr, supported))
        raise ValueError(f"{key} {value!r} is not supported, only {listed}")

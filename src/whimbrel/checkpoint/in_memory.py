"""Tensors that a program gives by name, read as those of a checkpoint are."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from whimbrel.checkpoint.usage import Usage
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import FLOAT_TYPES, Array, on_host
from whimbrel.ops.weights import Dense


def take_tensor(name: object, given: Any, *, copy: bool = False) -> Any:
    """Check a NumPy array or a PyTorch tensor. Only one on a GPU stays a tensor."""
    if not isinstance(name, str):
        raise CheckpointError(f"a tensor's name must be a string, not {name!r:.40}")
    torch = sys.modules.get("torch")
    if torch and isinstance(given, torch.Tensor):
        given = given.detach()
        if type(given) is not torch.Tensor or given.is_meta or given.layout != torch.strided:
            raise CheckpointError(f"tensor {name:.200} is sharded, sparse or empty: give all of it")
        if given.is_floating_point() and given.itemsize not in (2, 4):
            raise CheckpointError(f"tensor {name:.200} is {given.dtype}: not 16 or 32 bits")
        if given.is_cuda and given.is_floating_point():
            given = given.clone() if copy else given
            torch.cuda.current_stream(given.device).synchronize()  # the engine has another
            return given
        given = on_host(given)
    if not isinstance(given, np.ndarray):
        kind = type(given).__name__
        raise CheckpointError(f"tensor {name:.200} is a {kind}, but must be NumPy's or PyTorch's")
    if given.dtype not in FLOAT_TYPES and given.dtype.kind not in "iu":
        raise CheckpointError(f"tensor {name:.200} is {given.dtype}: give floats of 16 or 32 bits")
    return given.copy() if copy else given


class InMemory:
    """Some of a model's tensors, from `take_tensor`. Its methods are those of a `Checkpoint`."""

    def __init__(self, tensors: Mapping[str, Any], translate: Callable[[str], str]) -> None:
        self._tensors, self._usage = tensors, Usage()
        self.stored_names: dict[str, str] = {}  # as they were given, by the model's name
        for name in tensors:
            if (first := self.stored_names.setdefault(translate(name), name)) != name:
                raise CheckpointError(f"tensors {first:.200} and {name:.200} are the same one")

    def has(self, module: str) -> bool:
        return self._matrix_name(module) in self.stored_names

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return (
            tuple(self._tensors[self.stored_names[name]].shape)
            if name in self.stored_names
            else None
        )

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        return on_host(self._floats(name, shape)).astype(np.float32)

    def ids(self, name: str, shape: tuple[int, ...]) -> Array:
        values = on_host(self._read(name, shape))
        if values.dtype.kind not in "iu":
            raise CheckpointError(f"tensor {name} is {values.dtype}, where integers are needed")
        return values.astype(np.int64)

    def matrix(self, module: str, rows: int, columns: int, only: object = None) -> Dense:
        return Dense(self._floats(self._matrix_name(module), (rows, columns)))

    def stacked(
        self, module: str, rows: int, columns: int, place: tuple[int, int], *, transposed: bool
    ) -> Dense:
        (index, count), shape = place, (columns, rows) if transposed else (rows, columns)
        values = self._floats(self._matrix_name(module), (count, *shape))[index]
        return Dense(values.T if transposed else values)

    def skip(self, module: str) -> None:
        self._usage.skip(module)

    def check_all_used(self) -> None:
        for name in self._usage.unused(self.stored_names):
            raise CheckpointError(f"the model has no tensor {self.stored_names[name]:.200}")

    def _matrix_name(self, module: str) -> str:
        return module if module in self.stored_names else f"{module}.weight"

    def _floats(self, name: str, shape: tuple[int, ...]) -> Any:
        values = self._read(name, shape)
        if isinstance(values, np.ndarray) and values.dtype not in FLOAT_TYPES:
            needed = "float32, float16 or bfloat16"
            raise CheckpointError(f"tensor {name} is {values.dtype}, where {needed} is needed")
        return values

    def _read(self, name: str, shape: tuple[int, ...]) -> Any:
        given = self.stored_names[name]
        if (found := list(self._tensors[given].shape)) != list(shape):
            raise CheckpointError(f"tensor {given} is {found}, but the model's is {list(shape)}")
        self._usage.note(name)
        return self._tensors[given]

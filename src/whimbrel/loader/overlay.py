"""The checkpoint that an update builds from: the new tensors, and stand-ins for all others."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.in_memory import InMemory
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.journal import Journal, MatrixKey
from whimbrel.ops.tensor import Array, on_host
from whimbrel.ops.weights import Dense, Weight, take_rows

NewTensors = Checkpoint | InMemory


@dataclass(frozen=True, kw_only=True)
class Replacement(Dense):
    """A matrix as an update sees it. Its values may be on a GPU, or not be given at all."""

    module: str
    is_given: bool
    loaded_kind: object  # so that it is fused with the same neighbours, whatever its type
    rows: Array  # of the whole matrix, which `take_rows` keeps track of
    read_whole: Callable[[], Weight]

    @property
    def kind(self) -> object:
        return self.loaded_kind

    def dequantize(self) -> Array:
        return take_rows(self.read_whole(), self.rows).dequantize()


@dataclass
class Overlay:
    """Reads `new`, and else what the model has now. Only if it `commits` is anything remembered.

    `replaced` has the matrices that differ from `loaded`'s. It keeps the values of the few that a
    layer computes with as it loads, such as those that bound an FP8 cache.
    """

    new: NewTensors
    loaded: Checkpoint
    journal: Journal
    replaced: dict[MatrixKey, Weight | None]
    commits: bool
    _seen: set[MatrixKey] = field(default_factory=set)

    def as_checkpoint(self) -> Checkpoint:
        view = copy(self.loaded)
        vars(view).update(
            has=self._has,
            shape_of=self._shape_of,
            array=partial(self._array, self.new.array),
            vector=lambda name, length: view.array(name, (length,)),
            ids=partial(self._array, self.new.ids),
            matrix=self._matrix,
            stacked=self._stacked,
            skip=self.new.skip,
        )
        return view

    def _has(self, module: str) -> bool:
        if module in (ties := self.journal.tied_heads).values():
            return False
        return module in ties or self.new.has(module) or self.loaded.has(module)

    def _shape_of(self, name: str) -> tuple[int, ...] | None:
        kept = self.journal.arrays.get(name)
        shapes = self.new.shape_of(name), self.loaded.shape_of(name), getattr(kept, "shape", None)
        return next((shape for shape in shapes if shape is not None), None)

    def _array(self, read: Callable[..., Array], name: str, shape: tuple[int, ...]) -> Array:
        if self.new.shape_of(name) is None:
            if name not in self.journal.arrays:
                raise CheckpointError(f"tensor {name} is missing from the update")
            return self.journal.arrays[name].reshape(shape).copy()
        array = read(name, shape)
        if self.commits:
            self.journal.arrays[name] = array.copy()
        return array

    def _matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, only: Any = None
    ) -> Weight:
        names = filter(None, (module, self.journal.tied_heads.get(module)))
        given = [self.new.matrix(it, rows, columns, only=only) for it in names if self.new.has(it)]
        if len(given) == 2 and not self.commits and not _are_equal(*given):
            head = self.journal.tied_heads[module]
            raise CheckpointError(f"{head} differs from {module}, but the model ties them")
        own_bias = self._new_bias(module, (rows,))
        original = partial(self.loaded.matrix, module, rows, columns)
        return self._wrap((module, None), (rows, columns), given, own_bias, original)

    def _stacked(
        self, module: str, rows: int, columns: int, place: tuple[int, int], *, transposed: bool
    ) -> Weight:
        def read(source: NewTensors) -> Weight:
            return source.stacked(module, rows, columns, place, transposed=transposed)

        given = [read(self.new)] if self.new.has(module) else []
        biases, original = self._new_bias(module, (place[1], rows)), partial(read, self.loaded)
        own_bias = None if biases is None else biases[place[0]]
        return self._wrap((module, place[0]), (rows, columns), given, own_bias, original)

    def _new_bias(self, module: str, shape: tuple[int, ...]) -> Array | None:
        names = (it for it in (f"{module}.bias", f"{module}_bias") if self.new.shape_of(it))
        return next((self.new.array(name, shape) for name in names), None)

    def _wrap(
        self,
        key: MatrixKey,
        shape: tuple[int, int],
        given: list[Weight],
        bias: Array | None,
        original: Callable[[], Weight],
    ) -> Weight:
        module, new = key[0], given[0] if given else None
        kind = self.journal.kinds.get(module, (Dense,))
        was_float = isinstance(kind, tuple) and kind[0] is Dense
        gives_floats = isinstance(new, Dense) or (new is None and bias is not None)
        if (new or gives_floats) and was_float != gives_floats:
            raise CheckpointError(
                f"{module} was loaded {'in floats' if was_float else 'quantised'}, and is given in "
                "another format: to train, load a float checkpoint, with quantization if wanted"
            )
        if new and self.commits and key not in self._seen:
            self._seen.add(key)
            self.replaced[key] = None
        weight: Weight
        if new is None or isinstance(new, Dense):
            weight = Replacement(
                new.values if new else np.broadcast_to(np.int8(0), shape),
                self.journal.biases.get(key) if bias is None else bias,
                module=module,
                is_given=bool(new),
                loaded_kind=kind,
                rows=np.arange(shape[0]),
                read_whole=partial(self._whole, key, new, original),
            )
        else:
            weight = new
        if self.commits and (new or bias is not None):
            self.journal.note_bias(key, weight, shape[0])
        return weight

    def _whole(self, key: MatrixKey, new: Dense | None, original: Callable[[], Weight]) -> Weight:
        if new:
            whole = Dense(on_host(new.values).copy())
            if self.commits:
                self.replaced[key] = whole
            return whole
        if kept := self.replaced.get(key):
            return kept
        needed = f"the update needs {key[0]} too, from which the model derives other values"
        if key in self.replaced:
            raise CheckpointError(needed)
        try:
            self.loaded.check_unchanged()
        except CheckpointError as error:
            raise CheckpointError(f"{needed}: {error}") from error
        return original()


def _are_equal(first: Weight, second: Weight) -> bool:
    if not (isinstance(first, Dense) and isinstance(second, Dense)):
        return np.array_equal(first.dequantize(), second.dequantize())
    return _address(first.values) == _address(second.values) or np.array_equal(
        on_host(first.values), on_host(second.values)
    )


def _address(values: Any) -> object:
    return values.__array_interface__ if isinstance(values, np.ndarray) else values.data_ptr()

"""Rounds a model's matrices once it is built, and those in int4 for a sample's inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Protocol

import numpy as np

from whimbrel.core.errors import CheckpointError
from whimbrel.core.settings import Quantization
from whimbrel.ops.shelf import Shelf
from whimbrel.ops.tensor import Array, Tensor, on_host
from whimbrel.ops.weights import Dense, GroupedInt, Packed, RowLevel, Weight

ROTATED_BLOCK = 64
"""The columns of a calibrated matrix that are rotated together, and share a grid."""

UNCALIBRATED_SCALE = ROTATED_BLOCK**-0.5
"""The input scale with which the rotation keeps lengths. Dummy weights are left with it."""

Advance = Callable[[float], object]
"""Gets the share of some work that is done, from 0 to 1."""

Inputs = Callable[[int], tuple[Array, Array]]
"""Gives one matrix of a stack its inputs `[tokens, columns]`, and their importance `[tokens]`."""


def calibrated_weight(codes: Array, scales: Array, offsets: Array, units: Array) -> GroupedInt:
    """A weight of int8 `scales` and `offsets` `[rows, blocks]`, in float32 `units` `[rows, 1]`."""
    return GroupedInt(codes, 4, ROTATED_BLOCK, RowLevel(scales, units), 8, RowLevel(offsets, units))


class Rounder(Protocol):
    """Rounds the parts of one matrix to int4, for inputs that are scaled and then rotated.

    The rotation multiplies each block by the Hadamard matrix of (−1)^popcount(i & j).
    """

    input_scales: Array  # BF16 [columns]

    def __call__(self, part: Array) -> GroupedInt: ...


NewRounder = Callable[[Sequence[Array], Array, Array], Rounder]
"""Takes a matrix's parts `[rows, columns]`, and what `Inputs` gives."""


class Unrounded(ABC):
    """A back end's packed matrix or stack, which has memory but no values yet."""

    matrix: Packed  # which has `columns` and `nbytes`
    is_calibrated: bool

    @abstractmethod
    def write_plainly(self, expert: int, row: int, part: Array) -> None:
        """Round floats `[rows, columns]` to their nearest codes, as the rows from `row` on."""

    @abstractmethod
    def write_calibrated(self, expert: int, parts: dict[int, Array], rounder: Rounder) -> None:
        """Write the input scales and the codes of one matrix. `parts` are by their first rows."""

    @abstractmethod
    def write_bias(self, expert: int, row: int, bias: Array) -> None: ...

    @abstractmethod
    def buffers(self) -> list[Tensor]:
        """All that is written, as flat tensors of bytes."""

    @abstractmethod
    def adopt(self, buffers: Iterator[Array]) -> None:
        """Take the next arrays as the contents of `buffers()`."""


@dataclass
class _Deferred:
    """A matrix or a stack, and where its floats are."""

    target: Unrounded
    readers: list[dict[int, Callable[[], Array]]] = field(default_factory=list)  # [expert][row]
    biases: list[tuple[int, int, Array]] = field(default_factory=list)  # each after the same two


class DeferredRounding:
    """The matrices whose rounding a back end has put off, between `open` and `close`.

    They get their values from `round`, or from `adopt` if an earlier launch has done that work.
    """

    def __init__(self) -> None:
        self.arithmetic: list[object] = []  # equal wherever the sample gives the same inputs
        # Surrounds `round`, so that a back end can explain its device's errors.
        self.guard: Callable[[], AbstractContextManager[None]] = nullcontext
        self.is_open = self._calibrates = False
        self._deferred: dict[int, _Deferred] = {}  # by the `id` of the matrix, as is the next
        self._waiting: dict[int, _Deferred] = {}
        self._shelf = Shelf()
        self._new_rounder: NewRounder | None = None  # during `round`, as are the next
        self._count: Callable[[int], object] = lambda size: None
        self._errors: list[CheckpointError] = []

    # For back ends

    def open(self, arithmetic: object, *, calibrates: bool) -> None:
        self.arithmetic.append(arithmetic)
        self.is_open, self._calibrates = True, calibrates

    def takes(self, parts: Sequence[Weight], scheme: Quantization | None) -> bool:
        """Whether the rounding of a matrix can be put off, which needs floats to read again."""
        return bool(self.is_open and scheme and isinstance(parts[0], Dense) and parts[0].reader)

    def calibrates(self, parts: Sequence[Weight], scheme: Quantization | None) -> bool:
        """Whether a matrix is rounded for the sample's inputs."""
        fits = scheme == "int4" and parts[0].shape[1] % ROTATED_BLOCK == 0
        return self._calibrates and fits and self.takes(parts, scheme)

    def add(self, target: Unrounded, count: int, experts: Iterable[Sequence[Weight]]) -> None:
        """Note where the floats of `target` are: `count` matrices, each as parts of its rows."""
        deferred, key = _Deferred(target), id(target.matrix)
        for expert, weights in zip(range(count), experts, strict=True):
            deferred.readers.append({})
            row = 0
            for weight in weights:
                assert isinstance(weight, Dense)
                read = weight.reader or self._shelf.put((key, expert, row), weight.values)
                deferred.readers[expert][row] = read
                if weight.bias is not None:
                    deferred.biases.append((expert, row, weight.bias.astype(np.float32)))
                row += weight.shape[0]
        self._deferred[key] = self._waiting[key] = deferred

    def keeps(self, matrix: Packed, expert: int, row: int, weight: Weight) -> bool:
        """Keep an update of a calibrated matrix for the next `round`, and refuse that of another.

        Its codes depend on all other weights, so every later update needs these floats too.
        """
        deferred = self._deferred.get(id(matrix))
        if not (deferred and deferred.target.is_calibrated):
            return False
        assert isinstance(weight, Dense)
        place = id(matrix), expert, row
        deferred.readers[expert][row] = self._shelf.put(place, on_host(weight.values))
        return True

    def awaits(self, *matrices: Packed) -> bool:
        """Whether an op must `calibrate` one of `matrices` before it multiplies by it."""
        return bool(self._waiting) and any(id(it) in self._waiting for it in matrices)

    def calibrate(self, matrix: Packed, inputs: Inputs) -> None:
        assert self._new_rounder
        deferred = self._start(id(matrix))
        for expert, readers in enumerate(deferred.readers):
            with self._going_on():
                parts = {row: read() for row, read in readers.items()}
                rounder = self._new_rounder(list(parts.values()), *inputs(expert))
                deferred.target.write_calibrated(expert, parts, rounder)
            self._count(matrix.nbytes // len(deferred.readers))

    def calibrate_linear(self, matrix: Packed, x: Array) -> None:
        """Calibrate for float32 `x`: `[tokens, columns]`, or `[tokens, matrices, columns]`."""
        grouped, equal = x if x.ndim == 3 else x[:, None], np.ones(len(x), np.float32)
        self.calibrate(matrix, lambda index: (grouped[:, index], equal))

    # For the loader

    @property
    def targets(self) -> list[Unrounded]:
        return [it.target for it in self._deferred.values()]

    @property
    def needs_sample(self) -> bool:
        return any(it.is_calibrated for it in self.targets)

    def close(self) -> None:
        """Have the matrices that are packed from now on rounded at once."""
        self.is_open = False

    def round(
        self, run_sample: Callable[[], object] | None, new_rounder: NewRounder, advance: Advance
    ) -> None:
        """Round all that waits. It may be called again, once weights have been overwritten.

        `run_sample` runs the model once. Each calibrated matrix is rounded as the sample reaches
        it, for the inputs that it then has. Without a sample, their values mean nothing.
        """
        calibrated = {key: it for key, it in self._deferred.items() if it.target.is_calibrated}
        self._waiting |= calibrated
        total, done = sum(it.target.matrix.nbytes for it in self._waiting.values()), 0

        def count(size: int) -> None:
            nonlocal done
            done += size
            advance(done / total)

        self._new_rounder, self._count, self._errors = new_rounder, count, []
        with self.guard():
            for key in list(self._waiting):
                if not (run_sample and key in calibrated):
                    self._round_plainly(self._start(key))
            if run_sample:
                run_sample()
            for matrix in [it.target.matrix for it in self._waiting.values()]:  # never reached
                self.calibrate(matrix, partial(_no_inputs, matrix.columns))
        self._new_rounder = None
        if self._errors:
            raise self._errors[0]

    def buffers(self) -> list[Tensor]:
        """All that `round` writes, as flat tensors of bytes."""
        return [buffer for target in self.targets for buffer in target.buffers()]

    def adopt(self, buffers: Sequence[Array]) -> None:
        """Take these arrays, which hold what `round` would write, for `buffers()`."""
        given = iter(buffers)
        for deferred in self._deferred.values():
            deferred.target.adopt(given)
            deferred.biases.clear()
        self._waiting.clear()

    def _start(self, key: int) -> _Deferred:
        deferred = self._waiting.pop(key)
        while deferred.biases:
            deferred.target.write_bias(*deferred.biases.pop())
        return deferred

    def _round_plainly(self, deferred: _Deferred) -> None:
        for expert, readers in enumerate(deferred.readers):
            for row, read in readers.items():
                with self._going_on():
                    deferred.target.write_plainly(expert, row, read())
        self._count(deferred.target.matrix.nbytes)

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        """Keep a fault of the weights for the end, since other ranks wait for this one's sample."""
        try:
            yield
        except CheckpointError as error:
            self._errors.append(error)


def with_first(
    experts: Iterable[Sequence[Weight]],
) -> tuple[Sequence[Weight], Iterator[Sequence[Weight]]]:
    """The first matrix of a stack, and then all of them."""
    rest = iter(experts)
    first = next(rest)
    return first, chain([first], rest)


def _no_inputs(columns: int, expert: int) -> tuple[Array, Array]:
    return np.zeros((0, columns), np.float32), np.zeros(0, np.float32)

"""Rounds a model's matrices once it is built, and those in int4 for a sample's inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from whimbrel import _native
from whimbrel.backends.cpu.feedback import BLOCK, Rounder
from whimbrel.backends.cpu.packing import Packer
from whimbrel.backends.cpu.shelf import Shelf
from whimbrel.core.errors import CheckpointError
from whimbrel.core.settings import Quantization
from whimbrel.ops.deferred import Advance, DeferredRounding
from whimbrel.ops.tensor import BFLOAT16, Array, on_host
from whimbrel.ops.weights import Dense, Weight

Inputs = Callable[[int], tuple[Array, Array]]
"""Gives one matrix of a stack its inputs `[tokens, columns]`, and their importance `[tokens]`."""


@dataclass
class _Deferred:
    """A matrix or a stack, and where its floats are."""

    matrix: _native.Matrix
    scheme: Quantization
    input_scales: Array | None  # BF16 [experts, columns], if it is calibrated
    readers: list[dict[int, Callable[[], Array]]] = field(default_factory=list)  # [expert][row]
    biases: list[tuple[int, int, Array]] = field(default_factory=list)  # each after the same two


class DeferringPacker(Packer, DeferredRounding):
    """A packer that, between `open` and `close`, puts off rounding what it can read again."""

    def __init__(self, cpu: _native.Cpu, dtype: np.dtype[Any], isa: str) -> None:
        super().__init__(cpu, dtype)
        self.arithmetic = isa, cpu.multiplies_bfloats, dtype.name
        self._is_open = self._calibrates = False
        self._deferred: dict[_native.Matrix, _Deferred] = {}
        self.waiting: dict[_native.Matrix, _Deferred] = {}  # those that are still to be rounded
        self._shelf = Shelf()
        self._count: Callable[[int], object] = lambda size: None
        self._errors: list[CheckpointError] = []

    @property
    def needs_sample(self) -> bool:
        return any(it.input_scales is not None for it in self._deferred.values())

    def open(self, *, calibrates: bool) -> None:
        self._is_open, self._calibrates = True, calibrates

    def close(self) -> None:
        self._is_open = False

    def pack(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        gated: bool,
        quantization: Quantization | None,
    ) -> _native.Matrix:
        if not (self._is_open and quantization):
            return super().pack(count, experts, gated, quantization)
        experts = iter(experts)
        first = next(experts)
        experts = chain([first], experts)
        if not (isinstance(first[0], Dense) and first[0].reader):
            return super().pack(count, experts, gated, quantization)

        matrix = self.allocate_rounded(count, first, gated, quantization)
        deferred = _Deferred(matrix, quantization, None)
        if self._calibrates and quantization == "int4" and matrix.columns % BLOCK == 0:
            deferred.input_scales = np.full((count, matrix.columns), 1 / 8, BFLOAT16)
            matrix.set_input_scales(deferred.input_scales.view(np.uint16))
            self.nbytes += deferred.input_scales.nbytes
        for expert, weights in zip(range(count), experts, strict=True):
            deferred.readers.append({})
            row = 0
            for weight in weights:
                assert isinstance(weight, Dense)
                read = weight.reader or self._shelf.put((matrix, expert, row), weight.values)
                deferred.readers[expert][row] = read
                if weight.bias is not None:
                    deferred.biases.append((expert, row, weight.bias.astype(np.float32)))
                row += weight.shape[0]
        self._deferred[matrix] = self.waiting[matrix] = deferred
        return matrix

    def overwrite(
        self,
        matrix: _native.Matrix,
        expert: int,
        row: int,
        weight: Weight,
        quantization: Quantization | None,
    ) -> bool:
        deferred = self._deferred.get(matrix)
        if deferred is None or deferred.input_scales is None:
            return super().overwrite(matrix, expert, row, weight, quantization)
        # Its codes depend on all other weights, so every later update needs these floats too.
        assert isinstance(weight, Dense)
        deferred.readers[expert][row] = self._shelf.put(
            (matrix, expert, row), on_host(weight.values)
        )
        return False

    def round(self, run_sample: Callable[[], object] | None, advance: Advance) -> None:
        calibrated = {
            it.matrix: it for it in self._deferred.values() if it.input_scales is not None
        }
        self.waiting |= calibrated
        total, done = sum(matrix.nbytes for matrix in self.waiting), 0

        def count(size: int) -> None:
            nonlocal done
            done += size
            advance(done / total)

        self._count, self._errors = count, []
        for matrix in list(self.waiting):
            if not (run_sample and matrix in calibrated):
                self._round_plainly(self.waiting.pop(matrix))
        if run_sample:
            run_sample()
            self._cpu.free_scratch()
        for matrix in list(self.waiting):  # which the sample never reached
            self.calibrate(matrix, partial(_no_inputs, matrix.columns))
        if self._errors:
            raise self._errors[0]

    def calibrate(self, matrix: _native.Matrix, inputs: Inputs) -> None:
        """Round a matrix that is `waiting`. An op calls this before it multiplies by it."""
        deferred = self.waiting.pop(matrix)
        assert deferred.input_scales is not None
        self._write_biases(deferred)
        for expert, readers in enumerate(deferred.readers):
            with self._going_on():
                parts = {row: read() for row, read in readers.items()}
                rounder = Rounder(self._cpu, list(parts.values()), *inputs(expert))
                deferred.input_scales[expert] = rounder.input_scales
                for row, part in parts.items():
                    super().overwrite(matrix, expert, row, rounder(part), None)
            self._count(matrix.nbytes // matrix.experts)

    def buffers(self) -> list[Array]:
        arrays = ((it.matrix.bytes(), it.input_scales) for it in self._deferred.values())
        return [it.view(np.uint8).reshape(-1) for it in chain(*arrays) if it is not None]

    def adopt(self, buffers: Sequence[Array]) -> None:
        given = iter(buffers)
        for deferred in self._deferred.values():
            deferred.matrix.set_bytes(next(given))
            deferred.biases.clear()
            if (scales := deferred.input_scales) is not None:
                scales[...] = next(given).view(BFLOAT16).reshape(scales.shape)
        self.waiting.clear()

    def _round_plainly(self, deferred: _Deferred) -> None:
        self._write_biases(deferred)
        for expert, readers in enumerate(deferred.readers):
            for row, read in readers.items():
                with self._going_on():
                    super().overwrite(deferred.matrix, expert, row, Dense(read()), deferred.scheme)
        self._count(deferred.matrix.nbytes)

    def _write_biases(self, deferred: _Deferred) -> None:
        while deferred.biases:
            self.overwrite_bias(deferred.matrix, *deferred.biases.pop())

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        """Keep a fault of the weights for the end, since other ranks wait for this one's sample."""
        try:
            yield
        except CheckpointError as error:
            self._errors.append(error)


def _no_inputs(columns: int, expert: int) -> tuple[Array, Array]:
    return np.zeros((0, columns), np.float32), np.zeros(0, np.float32)

"""Reads a GGUF file's metadata and its list of tensors.

The `gguf` package's reader makes several arrays for each token of the vocabulary, which takes
seconds, and keeps the whole file mapped.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.core.errors import CheckpointError

_NUMBERS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}  # by type id, for `struct`
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # outermost first, as in NumPy
    start: int
    part: int = 0  # of a split model

    @property
    def size(self) -> int:
        values, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // values * size


class CutHeaderError(CheckpointError):
    """The bytes at hand end before the header does."""


class Header:
    """The header at the start of `data`. That of a split model has the tensors of all parts."""

    def __init__(self, path: Path, data: memoryview) -> None:
        self.path = path
        self.files: list[CheckpointFile] = []  # none if the model is not downloaded
        self.keys_read: set[str] = set()
        if bytes(data[:8]) == b"version ":
            raise CheckpointError(f"{path} is only a Git LFS pointer, so run `git lfs pull`")
        if bytes(data[:4]) != b"GGUF":
            raise CheckpointError(f"{path} is neither a checkpoint folder nor a GGUF file")
        try:
            self._parse(_Cursor(data, 4))
        except (struct.error, KeyError, OverflowError, RecursionError) as error:
            kind = CutHeaderError if isinstance(error, struct.error) else CheckpointError
            raise kind(f"{path} is cut short or damaged in its header") from error

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """Return the value of `key`, checked to be a `kind`. Without a default, it is required."""
        self.keys_read.add(key)
        if key not in self.metadata:
            if default is ...:
                raise CheckpointError(f"{self.path} has no {key}")
            return default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{self.path}: {key}: {error}") from error

    def _parse(self, cursor: "_Cursor") -> None:
        version, tensor_count, key_count = cursor.numbers("IQQ")
        if version not in (2, 3):
            raise CheckpointError(
                f"{self.path} has GGUF version {version}; only 2 and 3, little-endian, are read"
            )
        self.metadata: dict[str, Any] = {}
        for _ in range(key_count):
            (key,), (kind,) = cursor.strings(1), cursor.numbers("I")
            (self.metadata[key],) = cursor.values(kind, 1)

        listed = []
        for _ in range(tensor_count):
            (name,), (axes,) = cursor.strings(1), cursor.numbers("I")
            *sizes, kind, offset = cursor.numbers(f"{axes}QIQ")
            listed.append((name, kind, tuple(reversed(sizes)), offset))
        base = cursor.position + -cursor.position % (self.get("general.alignment", int, 32) or 1)
        self.length = cursor.position
        self.tensors: dict[str, TensorInfo] = {}
        for name, kind, shape, offset in listed:
            if kind not in GGML_QUANT_SIZES:
                raise CheckpointError(
                    f"{self.path}: tensor {name} has the unknown GGUF type {kind}"
                )
            info = TensorInfo(name, GGMLQuantizationType(kind), shape, base + offset)
            if not shape or shape[-1] % GGML_QUANT_SIZES[info.type][0]:
                raise CheckpointError(
                    f"{self.path}: tensor {name} has rows that are not whole blocks"
                )
            self.tensors[name] = info


@dataclass
class _Cursor:
    """A read position in the header. Reading past the end raises `struct.error`."""

    data: memoryview
    position: int

    def numbers(self, layout: str) -> tuple[Any, ...]:
        parser = struct.Struct(f"<{layout}")
        numbers = parser.unpack_from(self.data, self.position)
        self.position += parser.size
        return numbers

    def strings(self, count: int) -> list[str]:
        data, end, length_at, strings = self.data, self.position, _LENGTH.unpack_from, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + length_at(data, end)[0]
            strings.append(str(data[start:end], "utf-8", "replace"))
        if end > len(data):
            raise struct.error
        self.position = end
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return [self.values(*self.numbers("IQ")) for _ in range(count)]
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))

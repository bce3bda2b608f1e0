"""Reads safetensors files, one mapping per tensor.

The `safetensors` package copies each tensor and keeps the whole file mapped, so loading would peak
at the size of the checkpoint. Here a tensor is never copied, and leaves memory with its array.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.json_file import read_json
from whimbrel.checkpoint.torch_file import Entry, list_tensors
from whimbrel.checkpoint.usage import Usage
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import BFLOAT16, FLOAT8, Array

SINGLE, INDEX, PICKLED = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    "F8_E4M3": FLOAT8,
    "F8_E8M0": np.dtype(np.uint8),
    "BOOL": np.dtype(np.bool_),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def shard_paths(folder: Path) -> list[Path]:
    """Return the paths of a folder's weight files. Those that an index names may not exist."""
    # In transformers' order: a quantised model often keeps the index of its float source.
    if (single := folder / SINGLE).exists():
        return [single]
    if (index := folder / INDEX).exists():
        return [folder / name for name in indexed_files(index)]
    if paths := sorted(set(folder.glob("*.safetensors")) - {folder / ADAPTER_FILES[0]}):
        return paths
    if (pickled := folder / PICKLED).exists():  # as many EAGLE heads are published
        return [pickled]
    raise CheckpointError(f"{folder} holds no .safetensors file")


def holds_adapter(folder: Path) -> bool:
    """Whether a folder has a LoRA adapter, and not just the config that merging one left behind."""
    has_file = any((folder / name).exists() for name in ADAPTER_FILES)
    return (folder / ADAPTER_CONFIG).exists() and (
        has_file or not (folder / "config.json").exists()
    )


def has_weights(folder: Path) -> bool:
    """Whether a folder has weight files other than an adapter's."""
    try:
        return bool(shard_paths(folder))
    except CheckpointError:
        return False


def indexed_files(index: Path) -> list[str]:
    return sorted(set(_weight_map(index).values()))


def _weight_map(index: Path) -> dict[str, str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to files")
    return files


class TensorFiles:
    """The tensors of all shards, by name."""

    def __init__(self, folder: Path, usage: Usage, paths: list[Path] | None = None) -> None:
        self._folder, self.usage = folder, usage
        self.files = {path: CheckpointFile(path) for path in paths or shard_paths(folder)}
        self._entries: dict[str, Entry] = {}
        homes: dict[str, str] | None = None
        for path, file in self.files.items():
            found = _read_header(file)
            for name in sorted(found.keys() & self._entries.keys()):
                if not (folder / INDEX).exists():
                    raise CheckpointError(
                        f"tensor {name} is in both {self._entries[name].path.name} and "
                        f"{path.name}: keep one model in {folder}"
                    )
                homes = homes or _weight_map(folder / INDEX)
                if folder / homes.get(name, "") != path:  # a stale copy
                    del found[name]
            self._entries |= found
        self.stored_names = {name: name for name in self._entries}  # by the name after `rename`

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def nbytes(self) -> int:
        return sum(entry.end - entry.start for entry in self._entries.values())

    def rename(self, translate: Callable[[str], str]) -> None:
        entries, stored_names = {}, dict[str, str]()
        for name, entry in self._entries.items():
            new, stored = translate(name), self.stored_names[name]
            if new in entries:
                raise CheckpointError(f"tensors {stored_names[new]} and {stored} both mean {new}")
            entries[new], stored_names[new] = entry, stored
        self._entries, self.stored_names = entries, stored_names

    def names(self) -> list[str]:
        return list(self._entries)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def dtype(self, name: str) -> np.dtype[Any]:
        if (stored := self._find(name).dtype) not in _DTYPES:
            raise CheckpointError(f"tensor {name} has the unsupported type {stored}")
        return _DTYPES[stored]

    def read(
        self, name: str, shape: tuple[int, ...] | None = None, index: int | None = None
    ) -> Array:
        """Map a tensor, or only item `index` of its first axis. `shape` is checked if given."""
        entry = self._find(name)
        if shape is not None and entry.shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {list(entry.shape)}, but the config needs {list(shape)}"
            )
        dtype, file = self.dtype(name), self.files[entry.path]
        if entry.end - entry.start != math.prod(entry.shape) * dtype.itemsize:
            raise CheckpointError(f"tensor {name} in {entry.path} does not fill its shape")
        self.usage.note(name)
        if index is None:
            return file.map(entry.start, dtype, entry.shape)
        start = entry.start + index * (entry.end - entry.start) // entry.shape[0]
        return file.map(start, dtype, entry.shape[1:])

    def _find(self, name: str) -> Entry:
        if name not in self._entries:
            raise CheckpointError(f"tensor {name} is missing from {self._folder}")
        return self._entries[name]


def _read_header(file: CheckpointFile) -> dict[str, Entry]:
    path, size, lead = file.path, file.size, file.read(0, 8)
    try:
        if lead == b"version ":
            raise ValueError("it is only a Git LFS pointer, so run `git lfs pull`")
        if path.suffix == ".bin":
            return list_tensors(path)
        base = 8 + int.from_bytes(lead, "little")
        if base > size:
            raise ValueError("its header is longer than the file")
        header = json.loads(file.read(8, base - 8))
        header.pop("__metadata__", None)
        entries = {name: _entry(path, base, fields) for name, fields in header.items()}
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        kind = "a PyTorch file of tensors" if path.suffix == ".bin" else "safetensors"
        raise CheckpointError(f"{path} is cut short or is not {kind}: {error}") from error
    if cut := [name for name, entry in entries.items() if entry.end > size]:
        first = min(cut, key=lambda name: entries[name].end)
        raise CheckpointError(
            f"{path} is truncated: tensor {first} ends at byte {entries[first].end} of {size}"
        )
    return entries


def _entry(path: Path, base: int, fields: dict[str, Any]) -> Entry:
    start, end = map(int, fields["data_offsets"])
    shape = tuple(map(int, fields["shape"]))
    if min(start, end - start, *shape) < 0:
        raise ValueError("a tensor has a negative size")
    if len(shape) > 32 or math.prod(filter(None, shape)) >= 2**60:  # even if it is empty
        raise ValueError("a tensor has a shape that no array can have")
    return Entry(path, str(fields["dtype"]), shape, base + start, base + end)

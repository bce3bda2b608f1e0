"""Reads and maps one file of a checkpoint, and detects changes to it during loading."""

import errno
import math
import os
import weakref
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from whimbrel._native import MappedFile
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array


class RemoteFile(NamedTuple):
    """A file on the hub, whose start can be read without downloading the rest."""

    name: str
    stream: Callable[[], Generator[bytes, None, None]]


class CheckpointFile:
    """An open file, with the inode, size and modification time that it had when opened.

    It stays open so that offsets from its header are never applied to a replacement, and because
    network file systems may renumber an inode that nobody holds.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self._unreadable(error) from error
        weakref.finalize(self, os.close, self._descriptor)
        self._mapped = MappedFile(self._descriptor)
        status = os.fstat(self._descriptor)
        self.size, self.stamp = status.st_size, _stamp(status)

    def check_unchanged(self) -> None:
        """Raise `CheckpointError` if the file was replaced or modified, or a mapped read failed."""
        try:
            unchanged = _stamp(self.path.stat()) == self.stamp
        except FileNotFoundError:
            unchanged = False
        except OSError as error:
            raise self._unreadable(error) from error
        if not unchanged:
            raise self._changed()
        if self._mapped.failed:
            raise CheckpointError(f"cannot read {self.path}: {os.strerror(errno.EIO)}")

    def read(self, offset: int, length: int) -> bytes:
        """Read `length` bytes, or fewer if they would pass the file's original end."""
        length = min(length, self.size - offset)
        try:
            data = os.pread(self._descriptor, length, offset)
        except OSError as error:
            raise self._unreadable(error) from error
        if len(data) < length:
            raise self._changed()
        return data

    def map(self, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        """Map part of the file as a read-only array, which is unmapped when it is dropped.

        If the file is cut meanwhile, the array reads as zeros, and `check_unchanged` raises.
        """
        self.check_unchanged()
        count = math.prod(shape)
        if count == 0:
            return np.empty(shape, dtype)
        try:
            data = self._mapped.map(offset, count * dtype.itemsize)
        except OSError as error:
            raise self._unreadable(error) from error
        array = data.view(dtype).reshape(shape)
        return array if array.flags.aligned else array.copy()

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} changed while it was being read: start again")

    def _unreadable(self, error: OSError) -> CheckpointError:
        return CheckpointError(f"cannot read {self.path}: {error.strerror}")


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns

"""One file of a checkpoint, which must not change while the model loads."""

import errno
import math
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from whimbrel._native import MappedFile
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array


class CheckpointFile:
    """An open file. Offsets from its header are only ever applied to the file that had that header.

    It stays open because network file systems may renumber an inode that nobody holds.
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
        """Up to `length` bytes: fewer only where the file ended when it was opened."""
        length = min(length, self.size - offset)
        try:
            data = os.pread(self._descriptor, length, offset)
        except OSError as error:
            raise self._unreadable(error) from error
        if len(data) < length:
            raise self._changed()
        return data

    def map(self, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        """A read-only array over part of the file, unmapped when the array is dropped.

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

"""One file of a checkpoint, which must not change while the model loads."""

import math
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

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
        """A read-only array over part of the file, unmapped when the array is dropped."""
        self.check_unchanged()
        count = math.prod(shape)
        if count == 0:
            return np.empty(shape, dtype)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        start, length = offset - lead, lead + count * dtype.itemsize
        try:
            mapping = mmap.mmap(self._descriptor, length, access=mmap.ACCESS_READ, offset=start)
        except OSError as error:
            raise self._unreadable(error) from error
        array = np.frombuffer(mapping, dtype, count, lead).reshape(shape)
        return array if array.flags.aligned else array.copy()

    def _changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} changed while it was being read: start again")

    def _unreadable(self, error: OSError) -> CheckpointError:
        return CheckpointError(f"cannot read {self.path}: {error.strerror}")


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns

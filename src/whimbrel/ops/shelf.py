"""Keeps float weights within reach, but out of memory."""

import tempfile
import weakref
from collections.abc import Callable, Hashable

import numpy as np

from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array

_IN_MEMORY = 2**24  # bytes, after which a file is made


class Shelf:
    """A temporary file of arrays. It has no name, so it goes with the process."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (closed next)
        weakref.finalize(self, self._file.close)
        self._offsets: dict[tuple[Hashable, int], int] = {}
        self._size = 0

    def put(self, key: Hashable, values: Array) -> Callable[[], Array]:
        """Store a copy of `values` in place of any other under `key`, and return its reader."""
        dtype, shape, size = values.dtype, values.shape, values.nbytes
        offset = self._offsets.setdefault((key, size), self._size)
        self._size = max(self._size, offset + size)
        try:
            self._file.seek(offset)
            self._file.write(np.ascontiguousarray(values).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise CheckpointError(
                f"cannot keep float weights in a temporary file ({error.strerror}): "
                "set TMPDIR to a folder with room for them, or turn off calibrate"
            ) from error

        def read() -> Array:
            self._file.seek(offset)
            return np.frombuffer(self._file.read(size), dtype).reshape(shape)

        return read

"""A page as bytes that check themselves, for a file or any other stream."""

import struct
import zlib
from io import BufferedIOBase

import numpy as np

from whimbrel.ops.tensor import Array

VERSION = 1
NAME_BYTES = 32
_HEADER = struct.Struct(f"<8sI{NAME_BYTES}sQI")  # magic, version, name, size, CRC-32


class DamagedRecord(Exception):
    def __str__(self) -> str:
        return "a page is damaged"


def write_record(stream: BufferedIOBase, name: bytes, data: Array) -> None:
    """Write a header, and then `data`, which is uint8 `[size]`."""
    stream.write(_header(name, data))
    stream.write(data.data)


def read_record(stream: BufferedIOBase, name: bytes, size: int) -> Array:
    """Read uint8 `[size]`. Raise `DamagedRecord` unless it is just what was written as `name`."""
    header, data = stream.read(_HEADER.size), np.empty(size, np.uint8)
    if stream.readinto(data.data) != size or header != _header(name, data):
        raise DamagedRecord
    return data


def _header(name: bytes, data: Array) -> bytes:
    return _HEADER.pack(b"WHIMBREL", VERSION, name, len(data), zlib.crc32(data.data))

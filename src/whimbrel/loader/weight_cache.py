"""The cache of rounded weights on disk, which a launch maps in place of rounding them again.

An entry is one file: a header, and then buffers, each from the start of a page. Its name says
which model and flags it is for, and its header what it was made from, so a stale one is replaced.
Files are only ever renamed into place or unlinked, which leaves their mappings as they were.
A partial file has its full size from the start, and is locked for as long as its writer lives.
"""

import fcntl
import hashlib
import logging
import mmap
import os
import re
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np

from whimbrel.ops.tensor import Array, Tensor, on_host

logger = logging.getLogger(__name__)

VERSION = 1
_MAGIC = b"whimbrel weights"
_HEADER = struct.Struct("<16sI32sI")  # the magic, the version, the key and the checksum
_PAGE, _HUGE_PAGE = 2**12, 2**21
_CHUNK = 2**23  # bytes that are summed or copied at a time
_OURS = re.compile(r"[0-9a-f]{32}\.(weights|\w+\.partial)")


def cache_folder() -> Path | None:
    """The cache's folder, or `None` for a user who has no home."""
    if folder := os.environ.get("WHIMBREL_WEIGHT_CACHE"):
        return Path(folder)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "whimbrel/weights").expanduser()
    except RuntimeError:
        logger.warning("weights: not cached, since there is no home: set WHIMBREL_WEIGHT_CACHE")
        return None


class CacheEntry:
    """The place of buffers of `sizes` bytes, in a cache of `limit` bytes.

    `name` and `key` are hashed by their `repr`. The key must cover all that decides the bytes.
    """

    def __init__(
        self, folder: Path, name: object, key: object, sizes: Sequence[int], limit: int
    ) -> None:
        self._path = folder / f"{_digest(name).hex()[:32]}.weights"
        self._key, self._sizes, self._limit = _digest((name, key, sizes)), sizes, limit
        padded = (size + -size % _PAGE for size in sizes)
        *self._offsets, self.size = accumulate(padded, initial=_PAGE)

    def read(self, threads: int) -> list[Array] | None:
        """Map the buffers, copy-on-write, unless they are absent, stale or damaged."""
        try:
            buffers = self._map(threads)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            logger.info("weights: %s is made again: %s", self._path, error)
            return None
        with suppress(OSError):  # a cache that is read-only still serves
            os.utime(self._path)
        return buffers

    def write(self, buffers: Sequence[Tensor], threads: int, ranks: int) -> None:
        """Store the buffers, in place of those used longest ago. A failure is only logged.

        Each of this host's `ranks` stores an entry like it, and one is of no use without the rest.
        Buffers on a GPU come to the host a chunk at a time.
        """
        try:
            if (total := ranks * self.size) > self._limit:
                raise OSError(f"their {total / 2**30:.1f} GiB exceed weight_cache_size")
            with self._partial_file() as file:
                self._make_room()
                if shutil.disk_usage(self._path.parent).free < total + self.size:
                    raise OSError("the disk is nearly full")
                header = np.frombuffer(self._header(_checksum(buffers, threads)), np.uint8)
                file.writelines(_in_huge_pages([header, *buffers]))
        except OSError as error:
            message = "weights: not cached in %s, so the next launch rounds them again: %s"
            logger.warning(message, self._path.parent, error.strerror or error)

    def _map(self, threads: int) -> list[Array]:
        with self._path.open("rb") as file:
            header = file.read(_HEADER.size)
            if header[:-4] != self._header(0)[:-4]:  # all but the checksum
                raise ValueError("it is out of date")
            if os.fstat(file.fileno()).st_size != self.size:
                raise ValueError("it has the wrong size")
            mapping = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # only advice, which not every system takes
            mapping.madvise(mmap.MADV_HUGEPAGE)
        data, spans = np.frombuffer(mapping, np.uint8), zip(self._offsets, self._sizes, strict=True)
        buffers = [data[at : at + size] for at, size in spans]
        if header != self._header(_checksum(buffers, threads)):
            raise ValueError("it fails its checksum")
        return buffers

    @contextmanager
    def _partial_file(self) -> Iterator[BinaryIO]:
        """Yield a new file, which becomes the entry if the block ends well."""
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(".partial", f"{self._path.stem}.", self._path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                with suppress(OSError):  # not every file system has locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                file.truncate(self.size)
                yield file
                file.flush()
                Path(name).replace(self._path)
        finally:
            Path(name).unlink(missing_ok=True)

    def _make_room(self) -> None:
        self._path.unlink(missing_ok=True)
        files = []
        for path in self._path.parent.iterdir():
            if _OURS.fullmatch(path.name):
                with suppress(FileNotFoundError):  # another launch has removed it
                    if path.suffix == ".partial" and _is_abandoned(path):
                        path.unlink()
                    else:
                        files.append((path.stat(), path))
        used = 0
        for status, path in sorted(files, key=lambda it: (it[1].suffix, -it[0].st_mtime_ns)):
            used += status.st_size  # of the partial files first
            if used > self._limit and path.suffix == ".weights":
                path.unlink(missing_ok=True)

    def _header(self, checksum: int) -> bytes:
        return _HEADER.pack(_MAGIC, VERSION, self._key, checksum)


def _is_abandoned(partial: Path) -> bool:
    """Whether the writer of a partial file was killed."""
    with suppress(OSError), partial.open("rb") as file:
        if os.fstat(file.fileno()).st_size:  # or else it may be about to be locked
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    return False


def _digest(facts: object) -> bytes:
    return hashlib.blake2b(repr(facts).encode(errors="backslashreplace"), digest_size=32).digest()


def _chunks(buffers: Sequence[Tensor]) -> Iterator[Tensor]:
    return (buffer[at : at + _CHUNK] for buffer in buffers for at in range(0, len(buffer), _CHUNK))


def _in_huge_pages(buffers: Sequence[Tensor]) -> Iterator[bytearray]:
    """Pad and join the buffers. Written in whole huge pages, they can be mapped as such."""
    pending = bytearray()
    for chunk in _chunks(buffers):
        pending += on_host(chunk).data
        pending += bytes(-len(chunk) % _PAGE)
        whole = len(pending) // _HUGE_PAGE * _HUGE_PAGE
        yield pending[:whole]
        del pending[:whole]
    yield pending


def _checksum(buffers: Sequence[Tensor], threads: int) -> int:
    """A CRC of a weighted sum of each page's words, which is as fast as memory can be read.

    The weights differ, so that order counts, and are odd, so that any one changed word does.
    """
    weights = np.random.PCG64(0).random_raw(_PAGE // 8) | np.uint64(1)

    def summary(chunk: Tensor) -> bytes:
        chunk = on_host(chunk)
        whole = len(chunk) // _PAGE * _PAGE
        sums = np.einsum("pw,w->p", chunk[:whole].view(np.uint64).reshape(-1, _PAGE // 8), weights)
        return bytes(sums.tobytes() + chunk[whole:].tobytes())

    with ThreadPoolExecutor(threads) as pool:
        return zlib.crc32(b"".join(pool.map(summary, _chunks(buffers))))

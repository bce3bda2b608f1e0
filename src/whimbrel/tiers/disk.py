"""A folder with a file for each page, which several processes and models may share."""

import errno
import logging
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from whimbrel.core.errors import SettingsError, describe
from whimbrel.ops.tensor import Array
from whimbrel.tiers.index import Index
from whimbrel.tiers.record import NAME_BYTES, VERSION, read_record, write_record

logger = logging.getLogger(__name__)

_BLOCK = 4096  # bytes; a page counts as whole blocks, with one more for its header
_LEFT_FREE_BYTES, _LEFT_FREE_SHARE = 2**30, 0.05  # of the file system, whichever is less
_PAGE_FILE, _PARTIAL = re.compile(f"[0-9a-f]{{{2 * NAME_BYTES}}}"), ".partial"
_ABANDONED_SECONDS = 60  # after which nobody is still writing a partial file


def size_on_disk(size: int) -> int:
    return size + -size % _BLOCK + _BLOCK


class Disk:
    """Keeps the most recently used pages, up to `limit` bytes.

    Its methods wait for the disk. They raise nothing: a fault is logged once, and is a miss. A page
    is written, renamed and then listed, and is checked whenever it is read.
    """

    def __init__(self, cache_dir: str, limit: int) -> None:
        self.folder = Path(cache_dir).expanduser().absolute() / f"pages-v{VERSION}"
        self.limit, self._index = limit, Index(self.folder / "index.sqlite")
        self._logged: set[str] = set()
        try:
            self._make_folder()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise SettingsError(
                    f"cache_dir: cannot use {self.folder}: {error.strerror}"
                ) from None

    def find(self, names: Sequence[bytes]) -> set[bytes]:
        with self._tolerating("look up pages"):
            return self._index.find(names)
        return set()

    def read(self, name: bytes, size: int) -> Array | None:
        """Read uint8 `[size]`. A page that is missing or damaged stays listed, until rewritten."""
        with self._tolerating("read a page"), self._path(name).open("rb") as file:
            return read_record(file, name, size)
        return None

    def write(self, name: bytes, data: Array, on_evicted: Callable[[bytes], object]) -> bool:
        """Store uint8 `[size]` in place of the oldest pages, and return whether that worked."""
        with self._tolerating("save a page"):
            self._make_folder()  # which a user may have deleted
            if self._index.may_lack_pages:
                self.recover()
            size, usage = size_on_disk(len(data)), shutil.disk_usage(self.folder)
            lacking = size + min(_LEFT_FREE_BYTES, int(usage.total * _LEFT_FREE_SHARE)) - usage.free
            evicted = self._index.evict(self.limit - size, lacking)
            for old in evicted:
                self._path(old).unlink(missing_ok=True)
                on_evicted(old)
            if lacking > 0 and not evicted:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._write_file(name, data, size)
            return True
        return False

    def touch(self, names: Sequence[bytes]) -> set[bytes]:
        """Mark pages as just used, the last of them most recently. Return those that are there."""
        with self._tolerating("update the index"):
            self._index.touch(names)
        return self.find(names)

    def recover(self) -> None:
        """List the pages that a kill or a lost index left unlisted, and delete partial files."""
        pages, long_ago = [], time.time() - _ABANDONED_SECONDS
        with self._tolerating("list the pages"):
            for path in self.folder.iterdir():
                with suppress(FileNotFoundError):  # another process has evicted it
                    status = path.stat()
                    if _PAGE_FILE.fullmatch(path.name):
                        size = status.st_size + -status.st_size % _BLOCK
                        pages.append((bytes.fromhex(path.name), size, status.st_mtime_ns))
                    elif path.suffix == _PARTIAL and status.st_mtime < long_ago:
                        path.unlink()
            self._index.match(pages)

    def digest(self, path: Path, compute: Callable[[], bytes]) -> bytes:
        """The digest of a model's file, which is computed only if the file is new or changed.

        `compute` must raise unless it has read the file that is at `path` now.
        """
        it = path.stat()
        stamp = ascii((path.resolve(), it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns))
        with self._tolerating("read the index"):
            if isinstance(known := self._index.digest(stamp), bytes):
                return known
        digest = compute()
        with self._tolerating("update the index"):
            self._index.note_digest(stamp, digest)
        return digest

    def close(self) -> None:
        self._index.close()

    def _path(self, name: bytes) -> Path:
        return self.folder / name.hex()

    def _make_folder(self) -> None:
        """Another user could read the pages of a shared folder, or plant some."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self.folder.lstat()
        if status.st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "it belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.folder.chmod(0o700)

    def _write_file(self, name: bytes, data: Array, size: int) -> None:
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self.folder)  # for its owner only
        path = Path(partial)
        try:
            with os.fdopen(descriptor, "wb") as file:
                write_record(file, name, data)
            path = path.replace(self._path(name))
            self._index.add(name, size)
        except Exception:
            path.unlink(missing_ok=True)
            raise

    @contextmanager
    def _tolerating(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if work not in self._logged:
                self._logged.add(work)
                cause = getattr(error, "strerror", None) or describe(error)
                logger.warning("cannot %s in %s, so some will miss: %s", work, self.folder, cause)

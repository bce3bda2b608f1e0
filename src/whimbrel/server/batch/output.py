"""A batch's output file: locked, resumed, and appended to one row at a time."""

import codecs
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from whimbrel.core.errors import SettingsError
from whimbrel.server.batch.lines import Line
from whimbrel.server.batch.resuming import Rows, pair_rows
from whimbrel.server.batch.rows import ROW_START, Origin, Row, encode_row
from whimbrel.server.errors import ApiError


class Output:
    """An open output file. A row is one write, so a kill can only tear the last, which is redone.

    Call `resume`, which changes nothing; then `repair`; then `write` for each missing line.
    """

    def __init__(self, path: Path, origin: Origin) -> None:
        if path.exists() and not path.is_file():
            raise SettingsError(f"{path} is not a regular file, which resuming needs")
        self._path, self._origin = path, origin
        self.errors: dict[int, str] = {}  # by the number of their line in the input
        self.cut_answers = 0
        self.unstamped_rows = 0
        with self._explaining():
            self._file = _open_alone(path)

    def close(self) -> None:
        with self._explaining():
            self._file.close()

    def resume(self, lines: list[Line]) -> list[Line]:
        """Check the rows that are there against `lines`, and return the lines that need one."""
        with self._explaining():
            rows = self._read_rows()
        pairs = pair_rows(rows, lines, self._origin, self._path)
        self._stale = rows.keys() - pairs.keys()
        for number, line in pairs.items():
            self._count(line, rows[number])
            self.unstamped_rows += rows[number].stamp is None
        answered = {line.number for line in pairs.values()}
        return [line for line in lines if line.number not in answered]

    def repair(self) -> None:
        """Remove a torn row and outdated error rows, and end the last line."""
        self.check_undisturbed()
        with self._explaining():
            if self._torn_bytes:
                self._size -= self._torn_bytes
                self._file.truncate(self._size)
            if self._stale:
                self._rewrite()
            if self._size and os.pread(self._file.fileno(), 1, self._size - 1) != b"\n":
                self._append(b"\n")

    def write(self, line: Line, reply: bytes | ApiError, url: str = "") -> None:
        data = encode_row(line, reply, url, self._origin)
        self.check_undisturbed()
        with self._explaining():
            self._append(data)
        self._count(line, msgspec.json.decode(data, type=Row))

    def check_undisturbed(self) -> None:
        """Fail if another program has replaced or resized the file, as editors ignore locks."""
        if not _is_at(self._file, self._path) or self._path.stat().st_size != self._size:
            raise SettingsError(
                f"another program has changed {self._path} during this run: "
                "run the command again to answer what it lacks"
            )

    def _read_rows(self) -> Rows:
        rows, self._torn_bytes = {}, 0
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            if not (text := data.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                rows[number] = msgspec.json.decode(text, type=Row)
            except (msgspec.DecodeError, UnicodeError):
                if not _is_torn(data):
                    raise SettingsError(
                        f"line {number} of {self._path} is not a batch result: "
                        "choose another output"
                    ) from None
                self._torn_bytes = len(data)
        self._size = self._file.tell()
        return rows

    def _rewrite(self) -> None:
        """Drop the stale rows through a copy that replaces the file, so a kill loses nothing."""
        target = self._path.resolve()
        staged = target.with_name(f".{target.name}.partial")
        staged.unlink(missing_ok=True)
        old, self._file = self._file, _open_alone(staged)
        with old:
            shutil.copymode(target, staged)
            old.seek(0)
            self._file.writelines(it for n, it in enumerate(old, 1) if n not in self._stale)
            self._file.flush()
            os.fsync(self._file.fileno())
            staged.replace(target)
        self._size = self._file.tell()

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        self._size += len(data)

    def _count(self, line: Line, row: Row) -> None:
        self.cut_answers += row.cut_answers
        if row.error:  # whose message starts with the number that its line had then
            self.errors[line.number] = row.error.message.partition(": ")[2]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError as error:
            raise SettingsError(f"another run is writing {self._path}") from error
        except OSError as error:
            raise SettingsError(f"cannot write {self._path}: {error.strerror}") from error


def _is_torn(line: bytes) -> bool:
    """Whether a line that does not parse is the start of one row, and so may be dropped."""
    text = line.removeprefix(codecs.BOM_UTF8).strip()
    starts_row = ROW_START.startswith(text[: len(ROW_START)])
    return starts_row and not line.endswith(b"\n") and ROW_START not in text[1:]


def _open_alone(path: Path) -> BinaryIO:
    """Open and lock `path`, since two runs on one output would answer every line twice."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not _is_at(file, path):  # the run that held the lock has just rewritten it
            raise BlockingIOError
    except OSError:
        file.close()
        raise
    return file


def _is_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())

"""The SQLite index of a folder of pages. It only says where to look: a page checks itself."""

import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_SCHEMA = """
PRAGMA synchronous = OFF;  -- safe against a kill; after a power cut, the index can be rebuilt
PRAGMA journal_mode = TRUNCATE;  -- WAL maps a file, whose damage would be a bus error
CREATE TABLE IF NOT EXISTS pages (name BLOB PRIMARY KEY, size INT, used INT) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_use ON pages (used);
CREATE TABLE IF NOT EXISTS total AS SELECT 0 AS size;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON pages
    BEGIN UPDATE total SET size = size + new.size; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON pages
    BEGIN UPDATE total SET size = size - old.size; END;
CREATE TABLE IF NOT EXISTS digests (stamp TEXT PRIMARY KEY, digest BLOB);
"""
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")  # the last: from a damaged schema
_BUSY_SECONDS = 2  # for another process's transaction
_MOST_PARAMETERS = 4096


class Index:
    """Lists the pages with their sizes and last uses. Any thread and process may use it."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self.may_lack_pages = True  # until `match`: after a kill, or if the file was lost

    def find(self, names: Sequence[bytes]) -> set[bytes]:
        found: set[bytes] = set()
        with self._transaction("DEFERRED") as db:
            for start in range(0, len(names), _MOST_PARAMETERS):
                some = names[start : start + _MOST_PARAMETERS]
                query = f"SELECT name FROM pages WHERE name IN ({', '.join('?' * len(some))})"
                found.update(name for (name,) in db.execute(query, some))
        return found

    def add(self, name: bytes, size: int) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM pages WHERE name = ?", (name,))
            db.execute("INSERT INTO pages VALUES (?, ?, ?)", (name, size, time.time_ns()))

    def touch(self, names: Sequence[bytes]) -> None:
        """Mark pages as just used, the last of them most recently."""
        with self._transaction() as db:
            uses = enumerate(names, time.time_ns())
            db.executemany("UPDATE pages SET used = ? WHERE name = ?", uses)

    def evict(self, most: int, least_freed: int) -> list[bytes]:
        """Drop the oldest pages until `most` bytes are left and `least_freed` are gone."""
        with self._transaction() as db:
            (total,) = db.execute("SELECT size FROM total").fetchone()
            excess, names = max(total - most, least_freed), []
            oldest = "SELECT name, size FROM pages ORDER BY used LIMIT 1"
            while excess > 0 and (row := db.execute(oldest).fetchone()):
                db.execute("DELETE FROM pages WHERE name = ?", row[:1])
                names.append(row[0])
                excess -= max(row[1], 1)
        return names

    def match(self, pages: Iterable[tuple[bytes, int, int]]) -> None:
        """Add those of these pages that are not listed: each a name, a size and a last use."""
        with self._transaction() as db:
            db.executemany("INSERT OR IGNORE INTO pages VALUES (?, ?, ?)", pages)
            db.execute("UPDATE total SET size = (SELECT coalesce(sum(size), 0) FROM pages)")
            self.may_lack_pages = False

    def digest(self, stamp: str) -> bytes | None:
        """The digest that was noted for a file with this stamp."""
        with self._transaction("DEFERRED") as db:
            row = db.execute("SELECT digest FROM digests WHERE stamp = ?", (stamp,)).fetchone()
        return row[0] if row else None

    def note_digest(self, stamp: str, digest: bytes) -> None:
        with self._transaction() as db:
            db.execute("REPLACE INTO digests VALUES (?, ?)", (stamp, digest))

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    @contextmanager
    def _transaction(self, mode: str = "IMMEDIATE") -> Iterator[sqlite3.Connection]:
        """After an error the next one connects again, and to a new file if this one is damaged."""
        with self._lock:
            try:
                with self._connect() as db:
                    db.execute(f"BEGIN {mode}")
                    yield db
            except Exception as error:
                self._disconnect()
                cause = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")  # as a row of garbage
                if cause.startswith(_DAMAGE) and not isinstance(error, OSError):
                    self._path.unlink(missing_ok=True)
                raise

    def _connect(self) -> sqlite3.Connection:
        if not self._connection:
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)  # SQLite gives its journal the same mode
                self.may_lack_pages = True
            self._connection = sqlite3.connect(
                self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connection.executescript(_SCHEMA)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

"""Whatever befalls the folder gives a miss, and never other bytes."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support.serving import until
from tests.support.tiers import HIT, ask, page_files
from whimbrel.core.errors import SettingsError
from whimbrel.tiers import disk as disk_module
from whimbrel.tiers.disk import Disk

SIZE = 20_000
WRITER = f"""
import itertools, sys, numpy
from whimbrel.tiers.disk import Disk
disk = Disk(sys.argv[1], 30 * {SIZE})
for number in itertools.cycle(range(60)):
    disk.write(number.to_bytes(32), numpy.full({SIZE}, number, "uint8"), lambda _: None)
"""


def write(disk, number):
    return disk.write(number.to_bytes(32), np.full(SIZE, number, np.uint8), lambda _: None)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 0x10
    path.write_bytes(data)


def scramble(path):
    """Spoil the rows of a database, and leave its header."""
    data = path.read_bytes()
    path.write_bytes(data[:4096] + random.Random(0).randbytes(len(data) - 4096))


PAGE_DAMAGE = {
    "a bit": lambda path, _: flip(path, -1000),
    "the version": lambda path, _: flip(path, 8),
    "cut": lambda path, _: os.truncate(path, 100),
    "deleted": lambda path, _: path.unlink(),
    "another page": lambda path, other: path.write_bytes(other),
}
INDEX_DAMAGE = {
    "cut": lambda path: os.truncate(path, 5000),
    "text": lambda path: path.write_text("no database " * 100),
    "rows": scramble,
    "deleted": os.unlink,
}


@pytest.mark.parametrize("damage", PAGE_DAMAGE)
def test_damaged_pages_miss_once(tiny, tmp_path, caplog, damage):
    ask(tiny("llama"), tmp_path / "other", [7] * 40)
    cold, other = ask(tiny("llama"), tmp_path), page_files(tmp_path / "other")[0].read_bytes()
    for path in page_files(tmp_path):
        PAGE_DAMAGE[damage](path, other)
    for cached in 0, HIT:
        answer = ask(tiny("llama"), tmp_path)
        assert answer == cold and answer.cached_tokens == cached
    assert "cannot read a page" in caplog.text


def test_a_late_read_of_a_damaged_page_spares_the_new_one(tmp_path, monkeypatch):
    disk, read_record = Disk(tmp_path, 2**30), disk_module.read_record
    write(disk, 0)
    flip(page_files(tmp_path)[0], -1)
    with monkeypatch.context() as patch:
        patch.setattr(disk_module, "read_record", lambda *it: write(disk, 0) and read_record(*it))
        assert disk.read(bytes(32), SIZE) is None
    assert disk.find([bytes(32)]) and disk.read(bytes(32), SIZE) is not None


@pytest.mark.parametrize("damage", INDEX_DAMAGE)
def test_a_damaged_index_is_rebuilt(tiny, tmp_path, damage):
    cold = ask(tiny("llama"), tmp_path)
    INDEX_DAMAGE[damage](next(tmp_path.glob("*/index.sqlite")))
    ask(tiny("llama"), tmp_path, [1])
    answer = ask(tiny("llama"), tmp_path)
    assert answer == cold and answer.cached_tokens == HIT


def test_a_write_that_fills_the_disk_leaves_nothing(tiny, tmp_path, monkeypatch, caplog):
    def fill(file, *_):
        file.write(b"some")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(disk_module, "write_record", fill)
        cold = ask(tiny("llama"), tmp_path)
    assert caplog.text.count("No space left on device") == 1
    assert all(path.name.startswith("index") for path in tmp_path.glob("*/*"))
    assert ask(tiny("llama"), tmp_path) == cold


def test_a_nearly_full_disk_gets_no_fuller(tmp_path, monkeypatch):
    disk, usage = Disk(tmp_path, 2**30), shutil.disk_usage(tmp_path)
    assert write(disk, 0) and write(disk, 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(total=2**40, free=2**30))
    assert write(disk, 2)
    assert [int(path.name, 16) for path in page_files(tmp_path)] == [1, 2]


def test_a_folder_that_is_deleted_comes_back(tmp_path):
    disk = Disk(tmp_path / "cache", 2**30)
    write(disk, 0)
    shutil.rmtree(tmp_path / "cache")
    write(disk, 1)  # which may be lost, as it finds that the index is gone
    assert write(disk, 2) and disk.find([bytes(32), (2).to_bytes(32)]) == {(2).to_bytes(32)}


def test_files_are_private(tiny, tmp_path, monkeypatch):
    (tmp_path / "pages-v1").mkdir(0o755)
    ask(tiny("llama"), tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(SettingsError, match="belongs to another user"):
        Disk(tmp_path, 2**30)


@pytest.mark.slow
def test_two_writers_that_are_killed(tmp_path):
    disk, names, hits = Disk(tmp_path, 30 * SIZE), [it.to_bytes(32) for it in range(60)], 0
    for _ in range(4):
        before = set(page_files(tmp_path))
        writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) for _ in range(2)]
        try:
            until(lambda: set(page_files(tmp_path)) != before)  # noqa: B023
            deadline = time.monotonic() + 0.3
            while time.monotonic() < deadline:
                for name in disk.find(names):
                    if (data := disk.read(name, SIZE)) is not None:
                        assert (data == name[-1]).all()
                        hits += 1
        finally:
            for writer in writers:
                writer.kill()
        assert [writer.wait() for writer in writers] == [-signal.SIGKILL] * 2
    for path in tmp_path.glob("*/*.partial"):
        os.utime(path, (0, 0))
    disk.recover()
    assert hits and write(disk, 99)
    files = [path for path in tmp_path.glob("*/*") if not path.name.startswith("index")]
    assert files == [path for path in files if len(path.name) == 64]
    assert sum(path.stat().st_size for path in files) <= disk.limit

"""Files that change while a model loads."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest

from tests.support.engine import open_engine, run
from tests.support.gguf_file import gguf_checkpoint
from tests.support.tiny import edit_config, save, tiny_model
from whimbrel.backends.cpu.packing import Packer
from whimbrel.core.errors import CheckpointError


def replace(path):
    """Replace a file by a copy with the same size and time, as a synchronising tool may."""
    shutil.copy2(path, path.with_name("new")).replace(path)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))


def cut(path):
    os.truncate(path, 100)


def before_packing(monkeypatch, change):
    """Make the change once, when the first matrix has been mapped but not yet read."""
    pack, changes = Packer.pack, [change]

    def pack_after_change(*arguments):
        while changes:
            changes.pop()()
        return pack(*arguments)

    monkeypatch.setattr(Packer, "pack", pack_after_change)


@pytest.mark.parametrize("change", [replace, overwrite, cut, os.remove])
@pytest.mark.parametrize("kind", ["safetensors", "F16", "Q4_0"])
def test_weights(tmp_path, monkeypatch, kind, change):
    if kind == "safetensors":
        model, path = save(tiny_model("llama"), tmp_path), tmp_path / "model.safetensors"
    else:
        model = path = gguf_checkpoint(tmp_path, kind)[0]
    os.utime(path, (1, 1))  # a file system's clock may not have ticked since it was written
    before_packing(monkeypatch, lambda: change(path))
    with pytest.raises(CheckpointError, match=f"{path.name} changed while it was being read"):
        open_engine(model, device="cpu")


def test_the_config(tmp_path, monkeypatch):
    save(tiny_model("llama"), tmp_path)
    before_packing(monkeypatch, lambda: edit_config(tmp_path, rms_norm_eps=0.1))
    with pytest.raises(CheckpointError, match=r"config\.json changed"):
        open_engine(tmp_path, device="cpu")


FOREIGN_FAULT = """
import mmap, pathlib, sys, numpy
from whimbrel.checkpoint.file import CheckpointFile
(path := pathlib.Path(sys.argv[1])).write_bytes(bytes(1 << 16))
ours = CheckpointFile(path).map(0, numpy.dtype("uint8"), (1 << 16,))
theirs = mmap.mmap((file := path.open("r+b")).fileno(), 0)
file.truncate(0)
print(ours.sum(), flush=True)
theirs[-1]
"""


def test_a_fault_in_another_mapping_still_reaches_its_handler(tmp_path):
    command = [sys.executable, "-X", "faulthandler", "-c", FOREIGN_FAULT, tmp_path / "file"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert (result.stdout, result.returncode) == ("0\n", -signal.SIGBUS)
    assert "Fatal Python error: Bus error" in result.stderr


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_loaded_model_no_longer_needs_its_files(tmp_path, device):
    engine = open_engine(save(tiny_model("llama"), tmp_path), device=device, prefix_cache=False)
    ask = partial(run, engine, [[1, 2, 3]], temperature=0, logprobs=1)
    before = ask()
    cut(tmp_path / "model.safetensors")
    assert ask() == before

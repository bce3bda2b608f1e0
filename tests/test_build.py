"""The build, on a machine that lacks what it needs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def configure(folder, compiler, *flags):
    command = [shutil.which("cmake", path=PATH), "-S", ROOT, "-B", folder, "-GNinja", *flags]
    environment = os.environ | {"PATH": PATH, "CXX": compiler}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "sudo apt install g++ python3-dev" in result.stderr
    return " ".join(result.stderr.split())


@pytest.mark.slow
def test_each_missing_prerequisite_is_named_in_turn(tmp_path):
    assert "no C++ compiler" in configure(tmp_path, "no-such-compiler")
    assert "no headers" in configure(tmp_path, "c++", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON")


@pytest.mark.slow
def test_a_compiler_with_an_older_library_is_named(tmp_path):
    (tmp_path / "atomic").write_text("namespace std { template <class T> struct atomic {}; }")
    assert "no C++20" in configure(tmp_path / "build", f"c++ -I{tmp_path}")

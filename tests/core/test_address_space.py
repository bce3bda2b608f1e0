"""The CPU back end under `ulimit -v`, which emulators and sanitizers do not honour."""

import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_failed_allocation_leaves_room_for_python():
    program = """
import numpy, resource
from whimbrel.backends.cpu import CpuBackend
from whimbrel.ops.norm import Norm
ops, x, held = CpuBackend(numpy.float32, 1), numpy.ones((512, 1024), numpy.float32), []
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 33 * 2**20, resource.RLIM_INFINITY))
try:
    while True:
        held.append(ops.norm.rms_norm(x, Norm(x[0], 1e-2)))
except MemoryError:
    assert held and bytearray(6 * 2**20)
"""
    subprocess.run([sys.executable, "-c", program], check=True)

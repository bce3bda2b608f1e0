"""Every kernel compiles for each kind of GPU, and fits its shared memory."""

import os
import subprocess
import sys

import pytest

from tests.backends.cuda import cross_compile
from whimbrel.backends.cuda.targets import TARGETS


@pytest.mark.slow
@pytest.mark.parametrize("gpu", TARGETS)
def test_kernels_compile_and_fit(gpu, request):
    command = [sys.executable, "-m", cross_compile.__name__, gpu]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment.pop("DISABLE_MMA_V3", None)  # which WHIMBREL_GPU_TARGET has left here
    done = subprocess.run(
        command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]

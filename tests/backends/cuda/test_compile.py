"""What Triton's compiler shows without a GPU."""

import os
import subprocess
import sys

import pytest

from tests.backends.cuda import cross_compile, late_kernels
from whimbrel.backends.cuda.targets import TARGETS

pytestmark = pytest.mark.slow


def assert_succeeds(request, module, *arguments):
    command = [sys.executable, "-m", module.__name__, *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment.pop("DISABLE_MMA_V3", None)  # which WHIMBREL_GPU_TARGET has left here
    done = subprocess.run(
        command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("gpu", TARGETS)
def test_kernels_compile_and_fit(gpu, request):
    assert_succeeds(request, cross_compile, gpu)


def test_no_kernel_compiles_after_a_warm_up(request):
    assert_succeeds(request, late_kernels, *late_kernels.CASES)

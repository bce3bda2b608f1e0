"""Settings that must be in place before any test module is imported."""

import os
import signal
import sys
import tempfile
from functools import cache

import pytest

from whimbrel.loader.gpus import count_gpus

# A background job inherits Ctrl-C as ignored, and the tests that send it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

# transformers is our oracle on the CPU, but calls these GPU kernels wherever they are installed.
sys.modules.update(dict.fromkeys(["fla", "causal_conv1d", "mamba_ssm"]))

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# Never the user's own cache. The processes that tests start share this one.
_WEIGHT_CACHE = tempfile.TemporaryDirectory(prefix="whimbrel-weights-")
os.environ["WHIMBREL_WEIGHT_CACHE"] = _WEIGHT_CACHE.name

if not count_gpus():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which PyTorch may cause


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    """Gives the tiny checkpoint of a family that reads images, with its oracle."""
    from tests.support.vision import tiny_vision

    return cache(lambda kind: tiny_vision(kind, tmp_path_factory.mktemp(kind)))

"""Settings that must be in place before any test module is imported."""

import os
import signal

from whimbrel.loader.device import count_gpus

# A background job inherits Ctrl-C as ignored, and the tests that send it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

if not count_gpus():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which PyTorch may cause

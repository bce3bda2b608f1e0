"""These tests run on every instruction set that the build and the machine offer.

They need only NumPy and pytest, so that CI can run them on emulated processors too.
"""

import numpy as np
import pytest

from whimbrel.backends.cpu import instruction_sets


@pytest.fixture(params=instruction_sets())
def isa(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)

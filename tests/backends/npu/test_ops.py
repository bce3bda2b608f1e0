"""Every op against the reference, with `torch_npu` or its stand-in."""

import pytest

from tests.support import op_suite
from whimbrel.core.settings import EngineSettings
from whimbrel.loader.device import open_device


@pytest.fixture
def ops(npu):
    return open_device(EngineSettings(device="npu"))


class TestAgainstTheReference(op_suite.Suite):
    pass

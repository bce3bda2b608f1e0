import os

import pytest
import torch


@pytest.fixture
def device():
    """PyTorch's name for the device under test."""
    return os.environ.get("WHIMBREL_TEST_TORCH_DEVICE", "cpu")


@pytest.fixture(autouse=True)
def one_thread():
    """The ops are tiny, and on a busy machine PyTorch's threads would wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)

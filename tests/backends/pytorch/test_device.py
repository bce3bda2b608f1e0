"""Choosing `torch:DEVICE`."""

import subprocess
import sys

import pytest
import torch

from tests.support.engine import open_engine
from tests.support.tiny import save, tiny_model
from whimbrel.backends.pytorch import TorchBackend
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_model("llama"), tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:x", "meta", "hpu", "ve", "cpu "])
def test_a_device_that_cannot_be_used_gets_one_line(folder, name):
    with pytest.raises(SettingsError, match=f"cannot use the device '{name}': .") as caught:
        open_engine(folder, device=f"torch:{name}")
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(({"device": each}, "must be one of .*torch:DEVICE") for each in ("torch", "torch:", 0)),
        ({"device": "mps", "enable_sleep_mode": True}, "enable_sleep_mode .* device mps"),
        ({"device": "npu", "tp": 2}, "tp .* cpu or cuda, not npu"),
        ({"device": "xpu:1", "deterministic": True}, "deterministic .* not xpu:1"),
        ({"device": "mps", "gpu_memory_utilization": 0.5}, "on mps, give kv_cache_memory_bytes"),
        ({"device": "torch:cpu", "tp": 2}, "tp .* cpu or cuda, not torch:cpu"),
        ({"device": "torch:cuda", "cpu_experts": True}, "cpu_experts .* not torch:cuda"),
        ({"device": "torch:cuda", "attention_backend": "triton"}, "attention_backend .* not torch"),
    ],
)
def test_refused_settings(flags, message):
    with pytest.raises(SettingsError, match=message):
        EngineSettings(**flags)


def test_the_command_says_that_pytorch_is_missing(folder):
    script = "import sys; sys.modules['torch'] = None; from whimbrel.cli import main; main()"
    command = [sys.executable, "-c", script, "bench", folder, "--device", "torch:cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0 and "Traceback" not in done.stderr
    assert done.stderr.endswith("device torch:cpu needs the package torch: pip install torch\n")


@pytest.mark.parametrize("name", ["xpu", "mps", "xpu:3"])
def test_an_accelerator_that_is_missing_is_named(folder, name):
    if torch.get_device_module(name).is_available():
        pytest.skip("this machine has one")
    with pytest.raises(SettingsError, match=f"cannot use the device '{name}': ."):
        open_engine(folder, device=name)


def test_its_own_families_are_no_fallbacks():
    assert TorchBackend("float32", "cpu").fallbacks == []

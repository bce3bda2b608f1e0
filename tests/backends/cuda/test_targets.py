"""GPUs that are not at hand: how each is recognised, and the kernels that only it takes."""

import os
from argparse import Namespace
from dataclasses import asdict
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.support import op_suite
from tests.support.gpu import HAS_GPU, HostOnlyBackend, open_gpu
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.targets import TARGETS
from whimbrel.cli import info
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import EngineSettings
from whimbrel.loader import device, gpus

H100 = {"major": 9, "minor": 0, "shared_memory_per_block_optin": 227 * 1024}
MI300X = {"major": 9, "minor": 4, "gcnArchName": "gfx942:sramecc+:xnack-"}


@pytest.fixture
def pretend(monkeypatch):
    """Has PyTorch describe a GPU. As in its ROCm builds, AMD's have no size of shared memory."""

    def pretend(facts, forced=""):
        common = {"name": "Card", "multi_processor_count": 100, "total_memory": 2**37}
        if "gcnArchName" not in facts:
            common |= {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
        properties = SimpleNamespace(**common, **facts)
        monkeypatch.setattr(os, "environ", os.environ | {"WHIMBREL_GPU_TARGET": forced})
        os.environ.pop("DISABLE_MMA_V3", None)
        monkeypatch.setattr(torch.version, "hip", "7.0" if "gcnArchName" in facts else None)
        answers = {"is_available": True, "device_count": 1, "current_device": 0}
        for name, answer in (answers | {"get_device_properties": properties}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return pretend


@pytest.mark.parametrize("kind", ["gfx942", "gfx950"])
def test_a_rocm_build_takes_the_portable_kernels(pretend, kind):
    pretend(MI300X | {"gcnArchName": f"{kind}:sramecc+"})
    gpu = Gpu.current()
    assert (gpu.sm, gpu.shared_memory, gpu.features) == (0, TARGETS[kind].shared_memory, set())


@pytest.mark.parametrize(("cuda", "scales_rows"), [("12.8", False), ("13.0", True)])
def test_what_an_h100_tells_of_itself(pretend, monkeypatch, cuda, scales_rows):
    pretend(H100)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert Gpu.current().bandwidth == pytest.approx(3.35e12, rel=1e-3)  # as NVIDIA rates it
    assert ("cublas_row_scales" in Gpu.current().features) == scales_rows


def test_an_amd_gpu_is_found_without_nvidias_driver(pretend, monkeypatch, tmp_path, capsys):
    pretend(MI300X)
    monkeypatch.setattr(gpus, "_AMD_DRIVER", tmp_path)
    monkeypatch.setattr(gpus, "find_spec", lambda _: SimpleNamespace(origin=tmp_path / "x.py"))
    assert not gpus.has_rocm()  # as on a desktop with a build for the CPU
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libtorch_hip.so").touch()
    monkeypatch.setattr(gpus, "ctypes", None)
    assert device.memory_at_most(EngineSettings()).size == 2**37

    def on_the_host(dtype, attention_backend, gpu, host):
        return HostOnlyBackend(dtype, gpu=Gpu(**asdict(gpu) | {"device": torch.device("cpu")}))

    monkeypatch.setattr("whimbrel.backends.cuda.CudaBackend", on_the_host)
    info.run(Namespace(device="auto"))
    shown = capsys.readouterr().out
    assert "Card, 131072 MiB" in shown and "cuda (Card)" in shown
    assert device.open_device(EngineSettings(deterministic=True)).gpu.deterministic

    pretend(MI300X | {"gcnArchName": "gfx1103"})  # a laptop's, which leaves models to the CPU
    assert not device.memory_at_most(EngineSettings()).is_gpu
    with pytest.raises(SettingsError, match="nor AMD's gfx942 or gfx950"):
        device.open_device(EngineSettings(device="cuda"))


@pytest.mark.parametrize("forced", TARGETS)
def test_hopper_runs_the_choices_of_any_other(pretend, forced):
    pretend(H100, forced)
    gpu = Gpu.current()
    assert (gpu.name, gpu.sm, gpu.shared_memory) == (f"Card as {forced}", *TARGETS[forced])
    assert ("wgmma" in gpu.features) == ("DISABLE_MMA_V3" not in os.environ) == (forced == "sm_90")


@pytest.mark.parametrize(
    ("facts", "forced", "message"),
    [
        (MI300X | {"gcnArchName": "gfx1100"}, "", "Card is gfx1100.*use device torch:cuda"),
        (H100 | {"major": 7, "minor": 5}, "", "Card is sm_75"),
        (H100, "hopper", "must be one of sm_80.*not 'hopper'"),
        (H100 | {"major": 10}, "sm_90", "cannot run"),
        (H100 | {"major": 8}, "sm_89", "cannot run"),
        (MI300X, "sm_80", "cannot run"),
        (MI300X, "gfx950", "cannot run"),
    ],
)
def test_refusals(pretend, facts, forced, message):
    pretend(facts, forced)
    with pytest.raises(SettingsError, match=message):
        Gpu.current()


def _mx_values(codes, scales, format):
    """`[rows, bytes]` → float32 `[rows, width]`, by the OCP's definition of MX formats."""
    if format == "e2m1":
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    values = codes.view({"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": ml_dtypes.float8_e4m3fn}[format])
    factors = scales.handle.data.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    return values.astype(np.float32) * factors.repeat(32, 1)


@pytest.mark.parametrize("encoding", ["fp8", "mxfp4"])
def test_block_scaled_index_logits(monkeypatch, encoding):
    ops, used = open_gpu("float32"), set()
    vars(ops.gpu)["features"] = ops.gpu.features - {"wgmma"} | {"block_scaled"}

    def dot_scaled(a, a_scales, a_format, b, b_scales, b_format):
        used.add(a_format)
        left = _mx_values(a.handle.data, a_scales, a_format)
        product = left @ _mx_values(b.handle.data.T, b_scales, b_format).T
        handle = interpreter.TensorHandle(product, tl.float32)
        return tl.tensor(handle, tl.block_type(tl.float32, list(product.shape)))

    if not HAS_GPU:  # the interpreter lacks it
        monkeypatch.setattr(tl, "dot_scaled", dot_scaled)
    op_suite.Suite().test_the_indexer(ops, encoding=encoding)
    assert HAS_GPU or used == {"e2m1" if encoding == "mxfp4" else "e4m3"}

"""Layouts against the packages of those who made them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support import quantized
from tests.support.makers import autoawq
from whimbrel.checkpoint import open_checkpoint
from whimbrel.checkpoint.formats.awq import to_awq

ROWS, COLUMNS = 160, 256


def load(folder, parts, settings):
    """The matrix that Whimbrel reads from these tensors."""
    tensors = {f"linear.{name}": part.contiguous() for name, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return open_checkpoint(str(folder)).matrix("linear", ROWS, COLUMNS).dequantize()


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return torch.randn(ROWS, COLUMNS) * (0.5 + torch.rand(ROWS, 1))


@pytest.mark.parametrize("group_size", [32, 128, COLUMNS])
def test_what_autoawq_packs_is_read(tmp_path, weight, group_size):
    rounded = quantized.round_to_integers(weight, 4, group_size)
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = rounded.dequantize()
    packed = autoawq()[0].from_linear(
        linear, 4, group_size, scales=rounded.scales.T.float(), zeros=rounded.zeros.T
    )
    read = load(tmp_path, packed.state_dict(), quantized.awq(group_size).settings)
    np.testing.assert_array_equal(read, rounded.dequantize())


def test_autoawq_reads_what_is_packed(weight):
    rounded = quantized.round_to_integers(weight, 4, 64)
    parts = to_awq(
        rounded.codes.byte().numpy(), rounded.zeros.byte().numpy(), rounded.scales.numpy()
    )
    qweight, qzeros, scales = map(torch.from_numpy, parts.values())
    read = autoawq()[1](qweight, qzeros, scales.float(), 4, 64)
    np.testing.assert_array_equal(read.T, rounded.dequantize())


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("pack-quantized", {"num_bits": 4, "group_size": 128}),
        ("pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False}),
        ("pack-quantized", {"num_bits": 4, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "group_size": 64, "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
        ("float-quantized", {"type": "float", "strategy": "tensor"}),
        ("float-quantized", {"type": "float", "strategy": "channel"}),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [128, 128]}),
        (
            "mxfp4-pack-quantized",
            {"type": "float", "num_bits": 4, "group_size": 32, "scale_dtype": torch.uint8},
        ),
    ],
    ids=str,
)
def test_what_compressed_tensors_packs_is_read(tmp_path, weight, format, options):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    args = quantization.QuantizationArgs(**options)
    tile = args.block_structure or (
        ROWS if args.strategy == "tensor" else 1,
        args.group_size or COLUMNS,
    )
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], tile, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    scale, zero_point = calculate_qparams(low, high, args)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(format)
    floats = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    parts = compressor.compress(floats, scheme)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=format)

    read = load(tmp_path, parts, config.model_dump(mode="json"))
    np.testing.assert_array_equal(read, compressor.decompress(parts, scheme)["weight"].float())
    assert np.abs(read - weight.numpy()).mean() < 0.15


def test_the_nvfp4_that_compressed_tensors_packs_is_read(tmp_path, weight):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    format, scheme = "nvfp4-pack-quantized", quantization.preset_name_to_scheme("NVFP4A16", [])
    whole = generate_gparam(*weight.aminmax())
    low, high = weight.unflatten(1, (-1, 16)).aminmax(dim=-1)
    scale, _ = calculate_qparams(low, high, scheme.weights, global_scale=whole)
    compressor = BaseCompressor.get_value_from_registry(format)
    floats = {"weight": weight, "weight_scale": scale, "weight_global_scale": whole}
    parts = compressor.compress(floats, scheme)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=format)

    read = load(tmp_path, parts, config.model_dump(mode="json"))
    rounded = compressor.decompress(parts, scheme)["weight"].float()  # to bfloat16
    np.testing.assert_allclose(read, rounded, rtol=2**-7)

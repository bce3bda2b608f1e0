"""Unsupported variants and damaged tensors are refused at load, in one line that names them."""

import re

import pytest
import torch

from tests.support.engine import open_engine
from tests.support.quantized import (
    LINEARS,
    SCHEMES,
    Scheme,
    awq,
    edit_tensors,
    quantized_checkpoint,
)
from tests.support.tiny import edit_config
from whimbrel.core.errors import CheckpointError

MODULE = "model.layers.0.mlp.down_proj"


def build(folder, name):
    return quantized_checkpoint(folder, SCHEMES[name], num_hidden_layers=1)[0]


def assert_refused(folder, text):
    with pytest.raises(CheckpointError, match=re.escape(text)) as caught:
        open_engine(folder, device="reference")
    assert "\n" not in str(caught.value)


def weights(**changes):
    group = SCHEMES["compressed-int4"].settings["config_groups"]["group_0"]
    return {"config_groups": {"group_0": {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("name", "changes", "text"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ("awq", {"quant_method": None}, "quant_method None"),
        ("awq", {"version": "GEMV"}, "version 'gemv'"),
        ("awq", {"version": "gemv_fast"}, "version 'gemv_fast'"),
        ("awq", {"version": None, "format": "marlin"}, "'marlin'"),
        ("awq", {"backend": "llm-awq"}, "backend 'llm-awq'"),
        ("awq", {"bits": 8}, "bits 8"),
        ("awq", {"bits": "four"}, "$.bits"),
        ("awq", {"zero_point": False}, "zero_point False"),
        ("awq", {"group_size": 0}, "group_size 0"),
        ("awq", {"group_size": 8}, "group_size 8"),
        ("awq", {"group_size": 384}, "128 inputs: no multiple of group_size 384"),
        ("awq", {"group_size": 32}, "q_proj.qzeros has shape [2, 16]"),
        ("gptq", {"bits": 5}, "bits 5"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 6}}}, "bits 6"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("gptq", {"rotation": "hadamard"}, "rotation 'hadamard'"),
        ("compressed-int4", {"format": "marlin-24"}, "'marlin-24'"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ("modelopt-nvfp4", {"group_size": 32}, "group_size 32"),
        ("auto-round-3", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("auto-round-3", {"packing_format": "auto_round:fake"}, "auto_round:fake"),
        ("compressed-int4", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("compressed-int4", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed-int4", weights(num_bits=3), "num_bits 3"),
        ("compressed-int4", weights(strategy="tensor_group"), "strategy 'tensor_group'"),
        ("compressed-int4", weights(symmetric=False), "weight_zero_point is missing"),
        ("fp8-block", {"fmt": "e5m2"}, "fmt 'e5m2'"),
        ("fp8-block", {"weight_block_size": [128, 48]}, "blocks of 128 × 48"),
        ("fp8-block", {"weight_block_size": [0, 128]}, "blocks of 0 × 128"),
    ],
)
def test_settings(tmp_path, name, changes, text):
    edit_config(build(tmp_path, name), quantization_config=SCHEMES[name].settings | changes)
    assert_refused(tmp_path, text)


def first_becomes(value):
    def change(tensor):
        tensor.view(-1)[0] = value
        return tensor

    return change


def shortened(tensor):
    return tensor[:-1]


@pytest.mark.parametrize(
    ("name", "part", "change", "text"),
    [
        *(("awq", part, None, "is missing") for part in ("qweight", "qzeros", "scales")),
        *(("awq", part, shortened, "has shape") for part in ("qweight", "qzeros", "scales")),
        ("awq", "qweight", torch.Tensor.long, "is int64"),
        ("awq", "scales", torch.Tensor.int, "is int32"),
        ("awq", "scales", first_becomes(torch.inf), "holds a scale that is not finite"),
        ("awq", "bias", lambda _: torch.ones(3), "has shape [3]"),
        ("gptq", "qweight", torch.t, "has shape"),
        ("gptq", "scales", first_becomes(torch.nan), "holds a scale that is not finite"),
        ("gptq", "g_idx", first_becomes(4), "names a group outside 0 to 3"),
        ("gptq", "g_idx", first_becomes(-1), "names a group outside"),
        ("gptq", "g_idx", first_becomes(1), "does not put 64 inputs in every group"),
        ("gptq-desc-act", "g_idx", None, "is missing"),
        ("compressed-int4", "weight_packed", None, "is missing"),
        ("compressed-int4", "weight_scale", shortened, "has shape"),
        ("compressed-int4", "weight_shape", first_becomes(5), "is [5, 256]"),
        ("compressed-int4-actorder", "weight_g_idx", None, "is missing"),
        ("compressed-int4-asymmetric", "weight_zero_point", shortened, "has shape"),
        ("compressed-int8", "weight_scale", None, "is missing"),
        ("compressed-mxfp4", "weight_scale", first_becomes(255), "holds a scale that is not"),
        ("modelopt-nvfp4", "weight_scale_2", None, "is missing"),
        ("modelopt-nvfp4", "weight_scale", first_becomes(torch.nan), "holds a scale that is not"),
        ("compressed-nvfp4", "weight_global_scale", first_becomes(0), "is zero"),
        ("auto-round-3", "qzeros", first_becomes(7), "holds an ambiguous zero point"),
        ("fp8-block", "weight_scale_inv", None, "is missing"),
        ("fp8-block", "weight_scale_inv", torch.t, "has shape"),
        ("fp8-block", "weight", lambda t: t.to(torch.float8_e5m2), "has the unsupported type"),
        ("fp8-block-ue8m0", "scale", first_becomes(255), "holds a scale that is not"),
        ("fp8-channel", "weight_scale", shortened, "has shape"),
        ("fp8-tensor", "weight_scale", first_becomes(torch.nan), "holds a scale that is not"),
    ],
)
def test_tensors(tmp_path, name, part, change, text):
    edit_tensors(build(tmp_path, name), {f"{MODULE}.{part}": change})
    assert_refused(tmp_path, f"{MODULE}.{part} {text}")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("awq", "q_proj is quantised in a way"),
        ("fp8-block", "q_proj.weight is float8_e4m3fn"),
    ],
)
def test_quantised_tensors_without_settings(tmp_path, name, text):
    edit_config(build(tmp_path, name), remove=["quantization_config"])
    assert_refused(tmp_path, text)


@pytest.mark.parametrize("floats", [r"experts\.2\.", r"experts\.2\.w3", r"experts\.2\.w2"])
def test_experts_of_one_layer_in_different_formats(tmp_path, floats):
    modules = {floats: None, LINEARS: awq()}
    quantized_checkpoint(tmp_path, Scheme(awq().settings, None), "mixtral", modules)
    assert_refused(tmp_path, "model.layers.0.block_sparse_moe.experts.2: ")

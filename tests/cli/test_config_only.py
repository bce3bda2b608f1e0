"""`whimbrel check --config-only` answers from config.json what loading the weights would."""

import json

import pytest

from tests.support.gguf_file import gguf_checkpoint
from tests.support.quantized import SCHEMES, quantized_checkpoint
from tests.support.tiny import FAMILIES, SIZES, edit_config, save, tiny_model
from whimbrel import WhimbrelError
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.checkpoint import open_checkpoint, open_config
from whimbrel.cli import parse, run
from whimbrel.core.settings import EngineSettings
from whimbrel.loader.estimate import estimate
from whimbrel.models import read_config

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def check(tmp_path, capsys):
    def check(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        run(parse(["check", str(tmp_path), "--config-only", "--device=cpu", "--threads=1", *flags]))
        return capsys.readouterr().out

    return check


@pytest.mark.parametrize(
    ("free", "verdict"),
    [(2**30, "too little"), (15.5 * 2**30, "enough for at most 4448 tokens"), (2**35, "enough")],
)
def test_it_passes_whatever_this_machine_has(check, monkeypatch, free, verdict):
    monkeypatch.setattr("whimbrel.core.host.free_memory", lambda **_: int(free))
    *needs, last = check(LLAMA_8B).splitlines()
    assert needs == [
        "supported: llama",
        "weights: at least 15.0 GiB",
        "cache: 128.0 KiB for each token",
        "total: at least 16.0 GiB, with one request of 8192 tokens",
    ]
    assert last.endswith(f"which is {verdict}")


@pytest.mark.parametrize(
    ("changes", "flag", "text"),
    [
        ({}, "--quantization=int8", "weights: at least 7.5 GiB\n"),
        ({}, "--tp=2", "weights: at least 7.5 GiB on each of 2 ranks\ncache: 64.0 KiB"),
        ({}, "--max-model-len=4096", "15.5 GiB, with one request of 4096 tokens"),
        ({"num_hidden_layers": 1}, "--kv-cache-dtype=fp8", "cache: 2.0 KiB"),
        ({"model_type": "mistral"}, "--tp=1", "and 512.0 MiB for each request"),
    ],
)
def test_flags_and_windows_count(check, changes, flag, text):
    assert text in check(LLAMA_8B | changes, flag)


@pytest.mark.parametrize(
    ("changes", "flags", "text"),
    [
        ({"model_type": "mamba"}, [], "mamba"),
        ({"hidden_act": "relu"}, [], "hidden_act"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, [], "bitsandbytes"),
        (
            {"quantization_config": {"quant_method": "fp8", "quant_algo": "W4A8_AWQ"}},
            [],
            "W4A8_AWQ",
        ),
        ({}, ["--tp=3"], "3 ranks cannot share"),
        ({}, ["--speculative=mtp"], "no MTP layer"),
    ],
)
def test_refusals_name_their_cause(check, changes, flags, text):
    with pytest.raises(WhimbrelError, match=text):
        check(SIZES | {"model_type": "llama"} | changes, *flags)


def test_a_format_that_only_hf_quant_config_names(check, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_SVD"}}')
    with pytest.raises(WhimbrelError, match="quant_algo 'NVFP4_SVD' is not supported"):
        check(LLAMA_8B)


def estimate_of(checkpoint):
    config, ops = read_config(checkpoint.config), ReferenceBackend("bfloat16")
    return estimate(checkpoint, config, EngineSettings(), ops)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_gives_the_sizes_that_the_weights_do(tmp_path, family):
    folder = str(save(tiny_model(family), tmp_path))
    assert estimate_of(open_config(folder)) == estimate_of(open_checkpoint(folder))


@pytest.mark.parametrize(
    ("scheme", "key", "floats"),
    [
        ("awq", "modules_to_not_convert", ["self_attn", "gate"]),
        ("fp8-block", "modules_to_not_convert", ["model.layers.*.self_attn"]),
        ("compressed-int4", "ignore", ["re:.*self_attn.*", "re:("]),
    ],
)
def test_modules_left_in_floats_count_as_floats(tmp_path, scheme, key, floats):
    quantized_checkpoint(tmp_path, SCHEMES[scheme], "qwen3_moe", modules="experts")
    edit_config(tmp_path, quantization_config=SCHEMES[scheme].settings | {key: floats})
    assert estimate_of(open_config(str(tmp_path))) == estimate_of(open_checkpoint(str(tmp_path)))


def test_a_gguf_file(tmp_path):
    path, model = gguf_checkpoint(tmp_path, "F16", "llama")
    values = sum(each.numel() for each in model.parameters() if each.ndim > 1)
    assert estimate_of(open_config(str(path))).weights == 2 * values

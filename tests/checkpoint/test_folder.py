"""Float checkpoint folders, whole and damaged."""

import json
import re
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engine import assert_engine_matches, assert_same_answers, open_engine, run
from tests.support.quantized import edit_tensors
from tests.support.tiny import edit_config, oracle_logprobs, save, tiny_model
from whimbrel.checkpoint import open_checkpoint
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.scope import Scope
from whimbrel.layers.vocabulary import Vocabulary
from whimbrel.ops.weights import Mxfp4

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP, NORM = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"
on_devices = pytest.mark.parametrize("device", ["reference", "cpu"])


def check(model, folder, device="reference"):
    engine = open_engine(folder, device=device, dtype="float32")
    assert_engine_matches(engine, partial(oracle_logprobs, model), lengths=(40,))
    return engine


def assert_refused(folder, text):
    with pytest.raises(CheckpointError, match=re.escape(text)) as caught:
        open_engine(folder, device="reference")
    assert "\n" not in str(caught.value)


@pytest.fixture
def folder(tmp_path):
    return save(tiny_model("llama"), tmp_path)


@on_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_shards(tmp_path, dtype, device):
    model = tiny_model("llama")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    save(model, tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    check(model.float(), tmp_path, device)
    (tmp_path / "model.safetensors.index.json").unlink()
    check(model, tmp_path, device)


@on_devices
@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=str)
def test_tied_embeddings_are_packed_once_however_they_are_stored(tmp_path, names, device):
    model = tiny_model("llama", tie_word_embeddings=True)
    copies = dict.fromkeys(names, lambda _: model.lm_head.weight.detach().clone())
    edit_tensors(save(model, tmp_path), {EMBEDDING: None} | copies)
    scope = Scope(check(model, tmp_path, device).ops, open_checkpoint(str(tmp_path)), None, 1)
    modules = scope / "model.embed_tokens", scope / "lm_head"
    vocabulary = Vocabulary(*modules, 203, 64, tied=True)
    assert vocabulary.table is vocabulary.head


def test_attn_factor_multiplies_yarns_amplitude(tmp_path):
    """As in DeepSeek-R1-0528-Qwen3-8B, where it cancels YaRN's own 1 + 0.1 ln 4."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    model = tiny_model("llama", rope_parameters=yarn | {"attention_factor": 1.0})
    harmless = {"finetuned": True, "extrapolation_factor": 1.0}
    scaling = yarn | harmless | {"attn_factor": 0.8782488562869419}
    edit_config(save(model, tmp_path), ["rope_parameters"], rope_scaling=scaling)
    check(model, tmp_path)


@pytest.mark.parametrize(
    "rope", [{"rope_type": "linear"}, {"rope_type": "yarn", "attention_factor": 1.1}], ids=str
)
def test_attn_factor_only_changes_yarns_default(tmp_path, rope):
    model = tiny_model("llama", rope_parameters=rope | {"factor": 4.0, "attn_factor": 0.5})
    check(model, save(model, tmp_path))


def test_gpt_oss_has_yarn_unless_it_says_otherwise(tmp_path):
    model = tiny_model("gpt_oss")
    edit_config(save(model, tmp_path), ["rope_parameters"])
    check(model, tmp_path)


def test_a_stored_head_that_differs_wins_over_the_config(folder):
    edit_config(folder, tie_word_embeddings=True)
    check(tiny_model("llama"), folder)


@pytest.mark.parametrize(
    ("name", "change", "text"),
    [
        *((name, None, "is missing") for name in (UP, NORM, HEAD, EMBEDDING)),
        (UP, torch.t, "has shape [64, 128], but the config needs [128, 64]"),
        (NORM, lambda t: t[:-1], "has shape [63]"),
        (EMBEDDING, lambda t: t[:200], "has shape [200, 64]"),
        (UP, torch.Tensor.int, "is int32"),
    ],
)
def test_a_bad_tensor_is_named(folder, name, change, text):
    edit_tensors(folder, {name: change})
    assert_refused(folder, f"tensor {name} {text}")


NO_ARRAY = b'{"t": {"dtype": "F32", "shape": [0, %d], "data_offsets": [0, 0]}}' % 2**70


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda data: data[:-1], f"is truncated: tensor {NORM}"),
        (lambda data: data[:100], "is cut short or is not safetensors"),
        (lambda data: b"", "is cut short or is not safetensors"),
        (lambda data: data.replace(b'"shape"', b'"shope"'), "is cut short or is not safetensors"),
        (lambda data: len(NO_ARRAY).to_bytes(8, "little") + NO_ARRAY, "no array can have"),
        (lambda data: data.replace(b'"F32"', b'"F16"'), "does not fill its shape"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"),
    ],
)
def test_a_damaged_file_is_named(folder, damage, text):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(folder, text)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(save(tiny_model("llama"), tmp_path, max_shard_size="40KB").glob("model-*"))[1]
    shard.unlink()
    assert_refused(tmp_path, shard.name)


def test_an_index_left_over_from_another_model_is_ignored(folder):
    index = {"weight_map": {UP: "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    check(tiny_model("llama"), folder)


def test_two_models_in_one_folder_are_not_mixed(folder):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    save(tiny_model("llama", seed=1), folder)
    (folder / "model.safetensors").rename(folder / "second.safetensors")
    assert_refused(folder, "is in both first.safetensors and second.safetensors")


def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path):
    model = tiny_model("llama")
    last = sorted(save(model, tmp_path, max_shard_size="40KB").glob("model-*"))[-1]
    tensors = load_file(last)
    assert UP not in tensors
    save_file({name: t.clone() for name, t in tensors.items()} | {UP: torch.zeros(128, 64)}, last)
    check(model, tmp_path)


def test_dummy_weights_say_that_they_are_not_quantised(folder, caplog):
    edit_config(folder, quantization_config={"quant_method": "awq"})
    open_checkpoint(str(folder), "dummy")
    assert "dummy weights are floats" in caplog.text


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": 5, "model_type": ["llama"]}, "is not supported"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"divisors": [1, 2]}}, "divisors"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "future_gain": 2}}, "future_gain"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": "awq"}, "quantization_config"),
    ],
    ids=str,
)
def test_a_bad_config_is_named(folder, changes, text):
    edit_config(folder, **changes)
    assert_refused(folder, text)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,}', "line 1"),
        (b"[]", "object"),
        (b'"\xe9"', "cannot read"),
    ],
)
def test_a_config_that_is_no_json_object(folder, content, text):
    (folder / "config.json").write_bytes(content)
    assert_refused(folder, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_editors_save_them(folder, encoding):
    expected = json.loads((folder / "config.json").read_text()) | {"note": "naïve"}
    texts = {
        "config.json": json.dumps(expected, indent="\t", ensure_ascii=False),
        "generation_config.json": '{"eos_token_id": [7, 9]}\n\n',
        "chat_template.jinja": "{{ messages }}\né",
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding, newline="\r\n")
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.config == expected
    assert checkpoint.end_tokens == {7, 9}
    assert checkpoint.tokenizer_config()["chat_template"] == texts["chat_template.jinja"]


def test_code_and_pickles_in_a_checkpoint_never_run(folder):
    witness = folder / "ran"
    (folder / "custom.py").write_text(f"open({str(witness)!r}, 'w')")
    (folder / "pytorch_model.bin").write_bytes(f"cbuiltins\nopen\n(V{witness}\nVw\ntR.".encode())
    edit_config(folder, auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})
    check(tiny_model("llama"), folder)
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "is not a PyTorch file of tensors")
    assert not witness.exists()


def test_dummy_experts_of_gpt_oss_are_mxfp4(tmp_path):
    tiny_model("gpt_oss").config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    dummy = open_checkpoint(str(tmp_path), "dummy")
    first, second = (dummy.stacked("experts", 64, 64, (i, 2), transposed=True) for i in range(2))
    assert isinstance(first, Mxfp4) and 0.015 < first.dequantize().std() < 0.03
    assert not np.array_equal(first.codes, second.codes)
    start = partial(open_engine, tmp_path, load_format="dummy", dtype="float32")
    engines = start(device="cpu"), start(device="reference")
    assert_same_answers(
        *(run(each, [[1, 2]], seed=0, logprobs=2, max_tokens=2) for each in engines)
    )

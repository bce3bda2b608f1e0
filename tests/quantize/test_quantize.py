"""`whimbrel quantize` on tiny models."""

import json
import resource
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.engine import assert_engine_matches, open_engine, random_prompt, run
from tests.support.makers import autoawq
from tests.support.quantized import awq, edit_tensors, load_oracle, quantized_checkpoint
from tests.support.tiny import EXPERT_FAMILIES, edit_config, oracle_logprobs, save, tiny_model
from whimbrel import cli
from whimbrel.checkpoint.hub import locate
from whimbrel.core.errors import CheckpointError, SettingsError
from whimbrel.quantize import Job, calibration, layer, output
from whimbrel.quantize.rounding import Sensitivity, round_matrix


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(calibration, "SAMPLE_TOKENS", 48)


def uneven_model(model_type, **overrides):
    """A few inputs of every linear are much larger than the rest, as in trained models."""
    model = tiny_model(model_type, **overrides)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "layernorm" in name:
                parameter *= 0.3
                parameter[::16] *= 8
            elif name.endswith(("v_proj.weight", "mlp.up_proj.weight")):
                parameter[::16] *= 4
    return model


def divergence(model, engine):
    """The mean squared difference of the engine's prompt logprobs from the float model's."""
    prompts = [random_prompt(48, seed) for seed in range(8)]
    answers = run(engine, prompts, max_tokens=1, prompt_logprobs=0)
    found = [[scored.logprob for scored in answer.prompt_logprobs] for answer in answers]
    expected = [oracle_logprobs(model, prompt)[np.arange(47), prompt[1:]] for prompt in prompts]
    return np.mean(np.square(np.subtract(found, expected)))


FAMILIES = [
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("qwen2", {"tie_word_embeddings": True}),
    ("qwen3", {"head_dim": 32}),
    ("qwen3_moe", {"mlp_only_layers": [0]}),
    ("smollm3", {}),
    *((family, {}) for family in EXPERT_FAMILIES if family != "qwen3_moe"),
]


@pytest.mark.parametrize(("model_type", "overrides"), FAMILIES)
def test_closer_to_the_float_model_than_plain_rounding(tmp_path, model_type, overrides):
    model = uneven_model(model_type, **overrides)
    source = save(model, tmp_path / "float")
    Job(str(source), 64).run(tmp_path / "awq")
    flags = {"device": "reference", "dtype": "float32"}
    plain = divergence(model, open_engine(source, quantization="int4", **flags))
    assert divergence(model, open_engine(tmp_path / "awq", **flags)) < 0.5 * plain


@pytest.mark.parametrize(("model_type", "overrides"), FAMILIES)
def test_scales_fold_without_changing_the_model(tmp_path, monkeypatch, model_type, overrides):
    """With rounding taken out, what is left must be the float model."""
    monkeypatch.setattr(layer, "round_matrix", lambda values, *_: [values])
    monkeypatch.setattr(layer, "to_awq", lambda values: {"weight": values})
    monkeypatch.setattr(Job, "_stored", lambda self, named: named)
    model = uneven_model(model_type, **overrides)
    Job(str(save(model, tmp_path / "float"))).run(tmp_path / "scaled")

    norm = "model.layers.0.post_attention_layernorm.weight"
    ratios = load_file(tmp_path / "scaled/model.safetensors")[norm] / model.state_dict()[norm]
    assert ratios.max() > 1.5 * ratios.min()
    engine = open_engine(tmp_path / "scaled", device="reference", dtype="float32")
    assert_engine_matches(engine, partial(oracle_logprobs, model), lengths=(40,))


@pytest.mark.parametrize("model_type", ["qwen2", "mixtral"])
def test_autoawq_and_transformers_read_the_folder(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(output, "SHARD_BYTES", 30_000)
    source, target = save(tiny_model(model_type), tmp_path / "float"), tmp_path / "awq"
    Job(str(source), 32).run(target)

    files = json.loads((target / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 2
    tensors = {name: load_file(target / file)[name] for name, file in files.items()}
    assert {tensor.dtype for tensor in tensors.values()} == {torch.int32, torch.float16}
    dequantize = autoawq()[1]
    for module in [name.removesuffix(".qweight") for name in files if name.endswith(".qweight")]:
        *packed, scales = (tensors.pop(f"{module}.{p}") for p in ("qweight", "qzeros", "scales"))
        tensors[f"{module}.weight"] = dequantize(*packed, scales.float(), 4, 32).T
    oracle = load_oracle(source, tensors)
    engine = open_engine(target, device="cpu", dtype="float32")
    assert_engine_matches(engine, partial(oracle_logprobs, oracle), lengths=(40,))

    settings = json.loads((target / "config.json").read_text())["quantization_config"]
    floats = settings.pop("modules_to_not_convert")
    assert settings.items() < awq(32).settings.items()
    assert (floats and floats[0]) == {"mixtral": "model.layers.0.block_sparse_moe.gate"}.get(
        model_type
    )


def test_experts_that_no_token_chose(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "generate", lambda *_: [[5]])
    model = tiny_model("mixtral")
    source = save(model, tmp_path / "float")
    Job(str(source), 32).run(tmp_path / "awq")
    plain = divergence(model, open_engine(source, device="reference", quantization="int4"))
    assert divergence(model, open_engine(tmp_path / "awq", device="reference")) < 3 * plain


def test_granite_experts_get_the_names_that_other_engines_read(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "generate", lambda *_: [[5]])
    Job(str(save(tiny_model("granitemoe"), tmp_path / "float"))).run(tmp_path / "awq")
    names = load_file(tmp_path / "awq/model.safetensors").keys()
    assert {f"model.layers.1.block_sparse_moe.experts.5.w{n}.qweight" for n in "123"} <= names


def test_every_chat_template_is_copied(tmp_path):
    name = "additional_chat_templates/tool_use.jinja"
    (source := tmp_path / "float" / name).parent.mkdir(parents=True)
    source.write_text("{{ tools }}")
    output.write_settings(tmp_path, tmp_path / "float", {})
    assert (tmp_path / name).read_text() == "{{ tools }}"


def test_more_experts_than_files_may_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "generate", lambda *_: [[5]])
    source = save(tiny_model("qwen3_moe", num_experts=24), tmp_path / "float")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
    try:
        Job(str(source)).run(tmp_path / "awq")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (tmp_path / "awq/model.safetensors").exists()


def test_later_columns_make_up_for_earlier_errors():
    random = np.random.default_rng(0)
    x = (random.normal(size=(4000, 24)) @ random.normal(size=(24, 192))).astype(np.float32)
    x += random.normal(size=x.shape)
    values = random.normal(size=(40, 192)).astype(np.float32)

    def error(hessian):
        codes, zeros, scales = round_matrix(values, Sensitivity.of(hessian, len(x)), 64)
        rounded = (codes.astype(np.float32) - zeros.repeat(64, 1)) * scales.repeat(64, 1)
        return np.square(x @ (rounded - values).T).mean()

    assert error(x.T @ x) < 0.3 * error(np.eye(192, dtype=np.float32))


@pytest.mark.parametrize("value", [0.0, 1e-12, 3.0, -3.0])
def test_constant_weights_and_silent_inputs(value):
    silent = Sensitivity.of(np.zeros((32, 32), np.float32), 10)
    codes, zeros, scales = round_matrix(np.full((8, 32), value, np.float32), silent, 32)
    np.testing.assert_allclose((codes.astype(np.float32) - zeros) * scales, value, atol=2e-3)


@pytest.fixture
def with_tokenizer(tmp_path):
    source = save(tiny_model("llama", vocab_size=49152).bfloat16(), tmp_path / "float")
    for path in locate("HuggingFaceTB/SmolLM2-135M-Instruct").glob("tokenizer*"):
        shutil.copyfile(path, source / path.name)
    return source


def test_command_gives_the_same_folder_twice_and_heeds_a_text(tmp_path, with_tokenizer, capsys):
    (tmp_path / "text").write_text("Waders probe the mud at low tide.\r\n" * 30, encoding="utf-16")
    (tmp_path / "again").mkdir()
    options = {"new/first": [], "again": [], "other": ["--calibration", str(tmp_path / "text")]}
    for name, extra in options.items():
        cli.run(cli.parse(["quantize", str(with_tokenizer), str(tmp_path / name), *extra]))
        assert "groups of 64" in capsys.readouterr().err
    first, again, other = ((tmp_path / name / "model.safetensors").read_bytes() for name in options)
    assert first == again != other
    names = {path.name for path in with_tokenizer.iterdir()}
    assert {path.name for path in (tmp_path / "again").iterdir()} == names
    assert len({path.stat().st_mode for path in (tmp_path / "again").iterdir()}) == 1


def test_an_interrupted_run_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        assert not (tmp_path / "awq").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(output, "write_settings", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Job(str(save(tiny_model("llama"), tmp_path / "float"))).run(tmp_path / "awq")
    assert [path.name for path in tmp_path.iterdir()] == ["float"]


def test_finished_work_is_kept_if_its_place_was_taken(tmp_path):
    target = tmp_path / "awq"
    with (
        pytest.raises(SettingsError, match="is complete") as caught,
        output.new_folder(target) as new,
    ):
        (new / "config.json").touch()
        (target / "other").mkdir(parents=True)
    assert str(new) in str(caught.value)
    assert (new / "config.json").exists()


def test_an_empty_folder_stays_itself(tmp_path, monkeypatch):
    (tmp_path / ".partial-killed").mkdir()
    tmp_path.chmod(0o750)
    monkeypatch.chdir(tmp_path)
    before = tmp_path.stat()
    with pytest.raises(KeyboardInterrupt), output.new_folder(Path()):
        raise KeyboardInterrupt
    with output.new_folder(Path()) as folder:
        (folder / "config.json").write_text("{}")
    assert sorted(path.name for path in Path().iterdir()) == [".partial-killed", "config.json"]
    assert (tmp_path.stat().st_ino, tmp_path.stat().st_mode) == (before.st_ino, before.st_mode)


def test_refusals(tmp_path, with_tokenizer):
    job = Job(str(with_tokenizer))
    with pytest.raises(SettingsError, match="exists and is not an empty folder"):
        job.run(with_tokenizer)
    with pytest.raises(SettingsError, match="cannot write"):
        job.run(with_tokenizer / "config.json/awq")
    with pytest.raises(SettingsError, match="calibration text is empty"):
        job.run(tmp_path / "awq", " \n")
    with pytest.raises(SettingsError, match="must be 32, 64 or 128, not 48"):
        Job(str(with_tokenizer), 48)
    with pytest.raises(SettingsError, match="64 inputs, no multiple of 128: use --group-size 64"):
        Job(str(with_tokenizer), 128)
    with pytest.raises(CheckpointError, match="needs a checkpoint folder"):
        Job(str(with_tokenizer / "model.safetensors"))
    with pytest.raises(CheckpointError, match="already quantised"):
        Job(str(quantized_checkpoint(tmp_path / "quantized", awq())[0]))

    edit_tensors(with_tokenizer, {"model.layers.1.mlp.up_proj.weight": lambda t: t * torch.nan})
    with pytest.raises(CheckpointError, match="up_proj holds a weight that is not finite"):
        Job(str(with_tokenizer)).run(tmp_path / "awq", "Some text.")
    edit_config(with_tokenizer, num_hidden_layers=3)
    with pytest.raises(CheckpointError, match=r"layers\.2\.input_layernorm\.weight is missing"):
        Job(str(with_tokenizer))
    assert not (tmp_path / "awq").exists()

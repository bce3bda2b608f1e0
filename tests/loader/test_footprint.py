"""A model that cannot fit is refused before it loads."""

import json
from functools import partial

import pytest

from tests.support.engine import open_engine
from tests.support.gguf_file import gguf_checkpoint
from tests.support.gpu import open_gpu
from tests.support.quantized import SCHEMES, quantized_checkpoint
from tests.support.tiny import HYBRID, edit_config, save, tiny_model
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.checkpoint import open_checkpoint, open_config
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import Capacity, EngineSettings
from whimbrel.distributed.ranks import Ranks
from whimbrel.layers.scope import Scope
from whimbrel.loader.estimate import draft_bytes
from whimbrel.loader.footprint import check_fit, least_bytes
from whimbrel.loader.sizing import _largest_plan
from whimbrel.models import find_model, read_config


def weigh(folder, quantization=None):
    checkpoint = open_checkpoint(str(folder))
    config = find_model(checkpoint.config).read(checkpoint.config)
    scope = Scope(ReferenceBackend("bfloat16"), checkpoint, quantization, 64)
    return least_bytes(config.build, scope)


def weights(model, *names):
    matrices = ((name, each) for name, each in model.named_parameters() if each.ndim > 1)
    return sum(each.numel() for name, each in matrices if not names or name.endswith(names))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "granitemoeshared"])
@pytest.mark.parametrize("tied", [False, True])
def test_every_matrix_counts_once(tmp_path, model_type, tied):
    model = tiny_model(model_type, tie_word_embeddings=tied)
    assert weigh(save(model, tmp_path)) == 2 * weights(model)


def test_recurrent_state_counts_too(tmp_path):
    model = tiny_model(HYBRID)
    state = 2 * 4 * (8 * 24 * 16 + 3 * (2 * 4 * 24 + 8 * 16))  # two layers, in float32
    matrices = weights(model) - weights(model, "conv1d.weight")
    assert weigh(save(model, tmp_path)) == 2 * matrices + 2 * state


def test_quantised_weights_count_by_their_codes(tmp_path):
    folder, oracle = quantized_checkpoint(tmp_path, SCHEMES["awq"])
    layers = weights(oracle, "proj.weight")
    assert weigh(folder) == layers // 2 + 2 * (weights(oracle) - layers)
    assert weigh(folder, "int4") == layers // 2 + weights(oracle) - layers


@pytest.mark.parametrize(("stored", "size"), [("bfloat16", 2), ("float32", 4)])
def test_a_config_counts_floats_as_they_are_stored(tmp_path, stored, size):
    model = tiny_model("llama")
    edit_config(save(model, tmp_path), dtype=stored)
    shapes = open_config(str(tmp_path))
    scope = Scope(ReferenceBackend("float32"), shapes, None, 64)
    assert least_bytes(read_config(shapes.config).build, scope) == size * weights(model)


def test_an_eagle_head_counts_by_its_layer_and_its_own_vocabulary(tmp_path):
    model = tiny_model("llama", num_hidden_layers=1, draft_vocab_size=48)
    model.config.save_pretrained(tmp_path)
    settings, ops = EngineSettings(speculative=str(tmp_path)), ReferenceBackend("bfloat16")
    count = weights(model, "proj.weight") + 48 * model.config.hidden_size
    assert draft_bytes(settings, ops) == 2 * count
    ops.draft_head_quantization = "int8"
    assert count <= draft_bytes(settings, ops) < 1.2 * count


def test_a_gpu_refuses_with_the_numbers(tmp_path, monkeypatch):
    config = {"model_type": "llama", "vocab_size": 1024, "num_hidden_layers": 2**11}
    config |= {"hidden_size": 2048, "intermediate_size": 2**13, "num_attention_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ops = open_gpu("bfloat16")
    monkeypatch.setattr(ops.linear, "pack", lambda *_, **__: pytest.fail("a weight was loaded"))
    monkeypatch.setattr("whimbrel.loader.device._open_gpu", lambda *_: ops)
    with pytest.raises(SettingsError, match=r"at least 256\.0 GiB, but [\d.]+ GiB is free.*--tp"):
        open_engine(tmp_path, device="cuda", load_format="dummy")


def test_a_cpu_refuses_too(tmp_path, monkeypatch):
    monkeypatch.setattr("whimbrel.core.host.free_memory", lambda **_: free)
    folder = save(tiny_model("llama"), tmp_path)
    for share, remedy in (
        (0.7, "--quantization int8"),
        (0.5, "--quantization int4"),
        (0.1, "--tp 16"),
    ):
        free = int(share * weigh(folder))
        with pytest.raises(SettingsError, match=f"the model needs at least .*: use {remedy}"):
            open_engine(folder, device="cpu", dtype="bfloat16")


def test_ranks_of_one_host_share_its_memory(tmp_path, monkeypatch):
    checkpoint = open_checkpoint(str(save(tiny_model("llama"), tmp_path)))
    monkeypatch.setattr("whimbrel.core.host.free_memory", lambda **_: weigh(tmp_path) + 1)
    build = find_model(checkpoint.config).read(checkpoint.config).build
    scope = partial(Scope, ReferenceBackend("bfloat16"), checkpoint, None, 64)
    check_fit(build, scope())
    with pytest.raises(SettingsError, match="as many hosts"):
        check_fit(build, scope(ranks=Ranks(neighbours=2)))


def test_the_largest_step_is_never_a_plain_decode():
    """A plain decode is recorded, and a GPU would count the graph's memory against its cache."""
    plan = _largest_plan(
        Capacity(context=64, page_size=8, step_tokens=4, max_num_seqs=4, groups=())
    )
    assert plan.chunks.lengths == [1] * 4
    assert not all(plan.chunks.samples)


@pytest.mark.parametrize(("kind", "in_file", "on_gpu"), [("Q2_K", 2.625, 4), ("Q5_K", 5.5, 8)])
def test_a_gpu_holds_gguf_codes_in_four_or_eight_bits(tmp_path, kind, in_file, on_gpu):
    path, oracle = gguf_checkpoint(tmp_path, kind)
    shapes = open_config(str(path))
    scope = Scope(ReferenceBackend("bfloat16"), shapes, None, 64)
    sizes = [
        least_bytes(read_config(shapes.config).build, scope, on_gpu=it) for it in (False, True)
    ]
    assert sizes == [weights(oracle) * bits // 8 for bits in (in_file, on_gpu)]

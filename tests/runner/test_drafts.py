"""A wrongly wired draft changes no answer, so its draft tokens are compared with an oracle's."""

import importlib
import pickle
import zipfile

import pytest
import torch

from tests.support.drafts import RandomHead, first_draft_tokens, unloadable
from tests.support.engine import open_engine, random_prompt, run
from tests.support.tiny import edit_config, save, tiny_model
from whimbrel import WhimbrelError

CHAIN = {"device": "cpu", "dtype": "float32", "speculative_steps": 3, "speculative_adaptive": False}


def check(head, folder, speculative):
    """Compare draft tokens on a cold prompt, on a partial cache hit, and after some cycles."""
    engine, prompt = (
        open_engine(folder, speculative=speculative, max_num_batched_tokens=50, **CHAIN),
        random_prompt(70),
    )
    for tokens, count in (prompt, 3), ([*prompt[:64], 5, 6], 3), (prompt, 9):
        (answer,) = run(engine, [tokens], max_tokens=count, temperature=0)
        assert first_draft_tokens(engine) == head.draft_tokens(tokens + answer.tokens[:-1], 3)


@pytest.mark.parametrize(
    ("kind", "speculators", "flags"),
    [
        ("eagle", False, {}),
        ("eagle", True, {"layernorms": True}),
        ("eagle3", False, {}),
        ("eagle3", False, {"fc_norm": True, "norm_output": True}),
        ("eagle3", True, {"norm_before_residual": True, "norm_before_fc": True}),
    ],
    ids=str,
)
def test_eagle(tmp_path, kind, speculators, flags):
    head = RandomHead(target := tiny_model("llama", num_hidden_layers=3), kind, **flags)
    check(head, save(target, tmp_path), head.save(tmp_path / "head", speculators=speculators))


def test_eagle_taps_a_layer_that_shares_its_cache(tmp_path):
    """That layer must then run on every row, and its input be scaled as in transformers."""
    target, llama = tiny_model("gemma4_text"), tiny_model("llama")
    llama.forward, llama.model.embed_tokens = target.forward, target.model.embed_tokens
    head = RandomHead(llama, "eagle3")  # a Llama layer, which drafts from Gemma's states
    check(head, save(target, tmp_path), head.save(tmp_path / "head"))


@pytest.mark.parametrize(
    "family",
    ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"],
)
def test_mtp(tmp_path, family):
    head = RandomHead(target := tiny_model(family), "mtp")
    check(head, tmp_path, head.save_into(save(target, tmp_path)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "tensor mtp.pre_fc_norm_embedding.weight is missing"),
        ({"mtp_num_hidden_layers": 0}, "no MTP layer"),
        ({"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings"),
    ],
)
def test_an_mtp_layer_that_cannot_be_read(tmp_path, changes, message):
    edit_config(unloadable(tiny_model("qwen3_next"), tmp_path), **changes)
    with pytest.raises(WhimbrelError, match=message):
        open_engine(tmp_path, speculative="mtp", device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_distilled_head_is_accepted(tmp_path, request, monkeypatch, kind):
    monkeypatch.syspath_prepend(request.config.rootpath / "examples")
    example = importlib.import_module(f"train_{kind}")
    save(target := tiny_model("llama", num_hidden_layers=4), tmp_path)
    prompts, params = (
        [random_prompt(4, seed) for seed in range(310)],
        {"max_tokens": 40, "temperature": 0},
    )
    answers = run(open_engine(tmp_path, device="cpu"), prompts, **params)
    pairs = [(prompt, answer.tokens) for prompt, answer in zip(prompts, answers, strict=True)]
    torch.manual_seed(0)
    example.train(
        target, pairs[10:], tmp_path / "head", vocabulary=190, epochs=3, rate=6e-3, report=len
    )

    lengths = []
    for tree in {}, {"speculative_topk": 4, "speculative_tokens": 12}:
        engine = open_engine(tmp_path, speculative=tmp_path / "head", **CHAIN, **tree)
        assert run(engine, prompts[:10], **params) == answers[:10]
        lengths.append(engine.load().accept_length)
    assert 1.05 < lengths[0] < lengths[1] - 0.1  # chance gives 1.005


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 300}, "its vocab_size is 300, not 203"),
        ({"hidden_size": 32}, "hidden_size of 32, but the model's is 64"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}, r"reads layers \[0, 1, 3\]"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1]}, r"fc.weight has shape \[64, 192\]"),
        ({"speculators_model_type": "medusa"}, "'medusa' is not supported"),
    ],
)
def test_a_head_that_does_not_fit(tmp_path, changes, message):
    head = RandomHead(target := tiny_model("llama", num_hidden_layers=3), "eagle3").save(
        tmp_path / "head"
    )
    edit_config(tmp_path / "head", **changes)
    with pytest.raises(WhimbrelError, match=f"the draft .*head: .*{message}"):
        open_engine(unloadable(target, tmp_path), speculative=head, device="cpu")


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    head = RandomHead(target := tiny_model("llama"), "eagle").save(tmp_path / "head")
    with zipfile.ZipFile(tmp_path / "head/pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"fc.weight": Touch()}))
    with pytest.raises(WhimbrelError, match="only tensors are read"):
        open_engine(save(target, tmp_path), speculative=head, device="cpu")
    assert not (tmp_path / "ran").exists()

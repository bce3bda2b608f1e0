"""Models with recurrent layers keep every feature of the engine, with the same bits on a CPU."""

from unittest.mock import patch

import pytest

from tests.support.drafts import RandomHead, unloadable
from tests.support.engine import (
    assert_same_answers,
    open_engine,
    random_prompt,
    run,
    run_and_cancel_some,
)
from tests.support.tiny import HYBRID, save, tiny_model
from whimbrel import WhimbrelError
from whimbrel.core.errors import StepFailed
from whimbrel.core.request import Request, TokenMask
from whimbrel.core.sampling import SamplingParams
from whimbrel.loader import sizing

PARAMS = {"max_tokens": 70, "seed": 5, "temperature": 0.2, "logprobs": 2}
PROMPTS = [random_prompt(length, seed=length) for length in (150, 64, 33, 1)]
PROMPTS += [PROMPTS[0][:100] + random_prompt(20), PROMPTS[1]]
FIXED = {"device": "cpu", "speculative_adaptive": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save(tiny_model(HYBRID, seed=1), folder / "other")
    save(tiny_model("llama"), folder / "llama")
    save(tiny_model("mistral"), folder / "windowed")
    return save(tiny_model(HYBRID), folder)


@pytest.fixture(scope="module")
def alone(folder):
    engine = open_engine(folder, device="cpu", prefix_cache=False, threads=1)
    return [run(engine, [prompt], **PARAMS)[0] for prompt in PROMPTS]


@pytest.mark.parametrize("draft", [None, "ngram", ".", "other", "llama", "windowed"])
@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_amid_hits_preemption_and_cancellation(folder, alone, monkeypatch, draft, like_a_gpu):
    sizes = {"max_total_tokens": 320, "max_num_batched_tokens": 50, "max_state_snapshots": 2}
    speculative = draft if draft in (None, "ngram") else folder / draft
    engine = open_engine(folder, speculative=speculative, max_num_seqs=4, **sizes, **FIXED)
    if like_a_gpu:
        monkeypatch.setattr(engine.ops, "recorded_size", lambda requests: max(requests, 4))
        monkeypatch.setattr(engine.ops, "recorded_tokens", lambda tokens: tokens + -tokens % 10)
        monkeypatch.setattr(engine.ops, "steps_ahead", 1)
    answers, cancelled = run_and_cancel_some(engine, PROMPTS * 3, **PARAMS)
    for id, (answer, expected) in enumerate(zip(answers, alone * 3, strict=True)):
        assert answer.logprobs == expected.logprobs[: len(answer.tokens) if id in cancelled else 99]
    load = engine.load()
    assert cancelled and load.preemptions and any(answer.cached_tokens for answer in answers)
    assert bool(load.verified) == bool(draft)


@pytest.mark.parametrize("draft", [None, "."])
def test_an_answers_snapshot_is_exact(folder, draft):
    engine = open_engine(folder, speculative=draft and folder, **FIXED)
    plain = open_engine(folder, device="cpu", prefix_cache=False)
    for seed, length in enumerate([30, 31, 32, 33]):
        (first,) = run(engine, [prompt := random_prompt(length, seed)], **PARAMS)
        turn = [prompt + first.tokens + [7]]
        (second,) = run(engine, turn, **PARAMS)
        assert second == run(plain, turn, **PARAMS)[0] and second.cached_tokens == 96


def test_a_snapshot_outlives_the_step_that_failed_to_copy_it(folder, alone):
    engine = open_engine(folder, device="cpu", max_num_seqs=1)
    engine.add(Request(-1, PROMPTS[2], SamplingParams(**PARAMS)))
    engine.step()  # ends at the snapshot, which is published now and copied by the next step
    with (
        patch.object(engine.ops.tensor, "put_rows", side_effect=MemoryError),
        pytest.raises(StepFailed),
    ):
        engine.step()
    answers = run(engine, [PROMPTS[3], PROMPTS[2]], **PARAMS)  # the first reuses the state's page
    assert answers == [alone[3], alone[2]] and answers[1].cached_tokens == 32


def test_a_perfect_hybrid_draft_stays_perfect_and_reads_nothing_twice(folder, monkeypatch):
    engine = open_engine(folder, speculative=folder, speculative_steps=3, **FIXED)
    drafter, rows = engine._speculator._drafter, []
    catch_up = drafter._catch_up
    monkeypatch.setattr(drafter, "_catch_up", lambda *at: (rows.append(at[1:]), catch_up(*at)))
    prompts = [random_prompt(length, length) for length in (40, 72)]  # runs end on page borders
    for hits in [0, 0], [64, 96], [96, 128]:
        rows.clear()
        answers = run(engine, prompts, max_tokens=33, temperature=0)
        assert [answer.cached_tokens for answer in answers] == hits
        assert min(done for done, _ in rows) >= min(hits) - 4
        prompts = [[*a, *b.tokens, 1, 2, 3] for a, b in zip(prompts, answers, strict=True)]
    assert engine.load().accept_length > 3.8


@pytest.mark.parametrize("device", ["cpu", "reference", "torch:cpu"])
def test_a_model_without_attention(tmp_path, monkeypatch, device):
    def measured(ops, largest_step):  # as on a GPU
        largest_step()
        return 2**24

    monkeypatch.setattr("whimbrel.ops.host.HostBackend.cache_memory", measured)
    save(model := tiny_model(HYBRID, layer_types=["linear_attention"] * 3), tmp_path)
    model.lm_head.weight.data[::3] = 0  # so that the draft errs at times
    flags = FIXED | {"device": device, "speculative": save(model, tmp_path / "draft")}
    engine, plain = open_engine(tmp_path, **flags), open_engine(tmp_path, device="cpu")
    params = PARAMS | {"max_tokens": 20}
    for hit in 0, 32:
        answers = run(engine, PROMPTS[1:3], **params)
        assert_same_answers(answers, run(plain, PROMPTS[1:3], **params))
        assert answers[0].cached_tokens == hit
    assert 1.2 < engine.load().accept_length < 4


def test_a_hybrid_drafts_for_a_plain_model(folder):
    plain = open_engine(folder / "llama", device="cpu")
    engine = open_engine(folder / "llama", speculative=folder, **FIXED)
    assert run(engine, PROMPTS * 2, **PARAMS) == run(plain, PROMPTS * 2, **PARAMS)
    assert engine.load().verified


def test_a_constraint_follows_the_accepted_path(folder):
    masks = tuple(TokenMask(list(range(step % 5, 203, 5)), only=False) for step in range(50))
    engine, plain = (open_engine(folder, speculative=it, **FIXED) for it in (folder, None))
    assert run(engine, PROMPTS, masks, **PARAMS) == run(plain, PROMPTS, masks, **PARAMS)
    assert 1.2 < engine.load().accept_length < 5


def test_a_head_drafts_a_chain_where_a_tree_is_usual(tmp_path, monkeypatch):
    monkeypatch.setattr("whimbrel.ops.host.HostBackend.free_rows", 128)
    save(tiny_model(HYBRID), tmp_path)
    head = RandomHead(tiny_model("llama", num_hidden_layers=3), "eagle3").save(tmp_path / "head")
    engine, plain = (open_engine(tmp_path, speculative=it, **FIXED) for it in (head, None))
    assert run(engine, PROMPTS, **PARAMS) == run(plain, PROMPTS, **PARAMS)
    assert engine.load().verified


@pytest.mark.parametrize(
    ("family", "draft"), [*((it, "llama") for it in (HYBRID, "lfm2", "nemotron_h")), ("llama", ".")]
)
def test_trees_are_refused_before_the_models_weights(folder, tmp_path, family, draft):
    model = unloadable(tiny_model(family), tmp_path)
    with pytest.raises(WhimbrelError, match="recurrent layers, which run no trees"):
        open_engine(model, device="cpu", speculative=folder / draft, speculative_topk=2)


@pytest.mark.parametrize(
    ("flags", "max_num_seqs", "snapshots"),
    [
        ({}, 30, 10),
        ({"prefix_cache": False}, 40, 0),
        ({"max_num_seqs": 2}, 2, 64),
        ({"max_num_seqs": 60}, 60, 1),
        ({"max_state_snapshots": 25}, 15, 25),
        ({"max_total_tokens": 32}, 60, 20),  # keys and values need less than their half
    ],
    ids=str,
)
def test_states_share_the_memory_with_keys_and_values(
    folder, monkeypatch, flags, max_num_seqs, snapshots
):
    def page_bytes(group, scope, kind):
        measure(group, scope, kind)
        group.page_bytes = {"state": 2**20, "full": 2**16}.get(kind, 0)

    measure = sizing._Group.__init__
    monkeypatch.setattr(sizing._Group, "__init__", page_bytes)
    monkeypatch.setattr("whimbrel.core.host.free_memory", lambda **_: 163 * 2**20)
    capacity = open_engine(folder, device="cpu", **flags).capacity
    full, state = capacity.groups
    assert (capacity.max_num_seqs, state.pages) == (max_num_seqs, 1 + max_num_seqs + snapshots)
    assert state.pages + full.pages / 16 <= 163 / 2


def test_states_that_cannot_fit_are_refused(folder, monkeypatch):
    monkeypatch.setattr("whimbrel.core.host.free_memory", lambda **_: 2**24)
    with pytest.raises(WhimbrelError, match=r"100002 recurrent states needs \d+ MiB, but 16 MiB"):
        open_engine(folder, device="cpu", max_state_snapshots=100_000)

"""Speculation changes nothing but speed."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support.drafts import unloadable
from tests.support.engine import assert_matches, open_engine, random_prompt, run
from tests.support.tiny import oracle_logprobs, save, tiny_model
from whimbrel import WhimbrelError
from whimbrel.core.request import Request, TokenMask
from whimbrel.core.sampling import SamplingParams
from whimbrel.ops.speculation import TreeShape
from whimbrel.runner.speculation.policy import Policy

FIXED = {"dtype": "float32", "speculative_adaptive": False}
TREE = {"speculative_steps": 4, "speculative_topk": 3, "speculative_tokens": 12}


def with_draft(folder, family="llama", noise=0.01):
    """A model, and flags for a slightly different copy that drafts for it."""
    save(model := tiny_model(family), folder)
    draft = tiny_model(family)
    with torch.no_grad():
        for parameter in draft.parameters():
            parameter += noise * torch.randn_like(parameter)
    return model, FIXED | {"speculative": str(save(draft, folder / "draft"))}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "gemma4_text", "llama4_text", "deepseek_v32"]
)
def test_a_tree(tmp_path, family, device):
    model, flags = with_draft(tmp_path, family)
    prompts = [random_prompt(50), random_prompt(1, 1)]
    params = {"max_tokens": 40, "temperature": 0, "logprobs": 2, "frequency_penalty": 0.5}
    plain = run(open_engine(tmp_path, device=device, dtype="float32"), prompts, **params)
    engine = open_engine(tmp_path, device=device, **flags, **TREE)
    for prompt, answer, expected in zip(
        prompts, run(engine, prompts, **params), plain, strict=True
    ):
        assert answer.tokens == expected.tokens
        assert_matches(prompt, answer, oracle_logprobs(model, prompt + answer.tokens))
    assert engine.load().accept_length > 1.3


def test_a_perfect_draft_is_always_accepted_even_after_plain_requests(tmp_path):
    _, flags = with_draft(tmp_path, "gemma2", noise=0)
    engine = open_engine(tmp_path, device="cpu", speculative_steps=4, **flags)
    run(engine, [random_prompt(100)], max_tokens=1)  # publishes pages that were never drafted for
    (answer,) = run(engine, [random_prompt(100)], max_tokens=60, temperature=0)
    assert (answer.cached_tokens, engine.load().accept_length) == (96, 5)


@pytest.mark.parametrize("size", [190, 230])
def test_a_draft_whose_vocabulary_is_padded_otherwise(tmp_path, size):
    folders = (
        save(tiny_model("llama"), tmp_path),
        save(tiny_model("llama", vocab_size=size), tmp_path / "draft"),
    )
    with pytest.raises(WhimbrelError, match=f"its vocab_size is {size}, not 203"):
        open_engine(tmp_path, device="cpu", speculative=folders[1], **FIXED)
    for folder in folders:
        (folder / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    engines = (
        open_engine(tmp_path, device="cpu", speculative=draft, **FIXED)
        for draft in (None, folders[1])
    )
    plain, drafted = (run(engine, [[202, 195, 3]], max_tokens=50, seed=0) for engine in engines)
    assert plain == drafted


def test_a_run_that_crosses_an_end(tmp_path):
    _, flags = with_draft(tmp_path, noise=0)
    plain = open_engine(tmp_path, device="cpu", dtype="float32", max_model_len=40)
    engine = open_engine(tmp_path, device="cpu", max_model_len=40, **flags)
    prompt, params = [random_prompt(5)], {"temperature": 0, "logprobs": 1, "repetition_penalty": 9}
    whole = run(plain, prompt, max_tokens=None, **params)[0].tokens
    ends = [{"max_tokens": count} for count in (None, *range(1, 9))]
    for end in ends + [{"stop_token_ids": [token]} for token in whole[:8]]:
        assert run(engine, prompt, **end, **params) == run(plain, prompt, **end, **params)
    assert engine.load().accepted > engine.load().verified


def test_sampling_keeps_the_models_distribution_with_a_bad_draft(tmp_path):
    save(model := tiny_model("llama", vocab_size=5), tmp_path)
    draft = save(tiny_model("llama", seed=1, vocab_size=5), tmp_path / "draft")
    engine = open_engine(
        tmp_path, device="cpu", speculative=draft, speculative_topk=2, speculative_steps=2, **FIXED
    )
    counts = np.zeros((5, 5, 5))
    for seed in range(1500):
        counts[tuple(run(engine, [[1, 2]], max_tokens=3, seed=seed)[0].tokens)] += 1
    expected = np.zeros_like(counts)
    for a, b in np.ndindex(5, 5):
        rows = oracle_logprobs(model, [1, 2, a, b])
        expected[a, b] = 1500 * np.exp(rows[1, a] + rows[2, b] + rows[3])
    cells = expected > 4
    assert np.square(counts - expected)[cells] @ (1 / expected[cells]) < 1.7 * cells.sum()
    assert engine.load().accept_length > 1.1


@pytest.mark.parametrize("tree", [{}, TREE])
def test_a_constraint_follows_the_accepted_path(tmp_path, tree):
    _, flags = with_draft(tmp_path, noise=0)
    masks = tuple(TokenMask(list(range(step % 5, 203, 5)), only=False) for step in range(30))

    def answer(engine):
        for id, own in enumerate([masks, ()]):
            engine.add(
                Request(
                    id, [7, id], SamplingParams(max_tokens=30, temperature=0), mask_schedule=own
                )
            )
        tokens = [], []
        while engine.busy:
            for update in engine.step():
                tokens[update.request_id].extend(update.tokens)
        return tokens

    engine = open_engine(tmp_path, device="cpu", **flags, **tree)
    assert answer(engine) == answer(open_engine(tmp_path, device="cpu", dtype="float32"))
    assert engine.load().accept_length > 1.5


def simulate(acceptance, cost_of_a_level, requests=1, policy=None):
    """Run the policy on simulated steps. Return its speedup over plain decoding, and itself."""
    policy = policy or Policy([TreeShape(depth, 1, depth + 1) for depth in range(1, 8)], 4)
    rng, tokens, seconds = np.random.default_rng(0), 0, 0
    for _ in range(1000):
        depth = policy.depth(requests)
        lens = np.minimum(rng.geometric(1 - acceptance, requests), depth + 1).tolist()
        policy.note(depth, lens, cost := 1 + cost_of_a_level * depth)
        tokens, seconds = tokens + np.mean(lens), seconds + cost
    return tokens / seconds, policy


@pytest.mark.parametrize("requests", [1, 32])
@pytest.mark.parametrize(("acceptance", "cost"), [(0, 0.3), (0.3, 0.9), (0.6, 0.3), (0.9, 0.1)])
def test_depth_follows_acceptance_and_cost(acceptance, cost, requests):
    best = max(
        sum(acceptance**i for i in range(depth + 1)) / (1 + cost * depth) for depth in range(8)
    )
    assert simulate(acceptance, cost, requests)[0] > (0.92 * best if requests == 1 else 0.96)


def test_plain_steps_timed_on_a_busy_machine_do_not_make_useless_drafts_look_free():
    _, policy = simulate(0, 0.2)
    for _ in range(5):
        policy.note(0, [1], 2.0)
    cycles = 0
    for _ in range(200):
        cycles += bool(depth := policy.depth(1))
        policy.note(depth, [1], 1 + 0.2 * depth)
    assert cycles < 40


def test_speculation_resumes_when_it_becomes_worthwhile():
    speed, policy = simulate(0, 0.2)
    assert speed > 0.97
    assert simulate(0.9, 0.2, policy=policy)[0] > 1.8


@pytest.mark.parametrize("depth", [1, 4])
def test_a_depth_that_was_timed_on_a_busy_machine_is_tried_again(depth):
    _, policy = simulate(0, 0.2)
    for _ in range(5):
        policy.note(depth, [1], 4.0)
    speeds = [simulate(0.9, 0.05, policy=policy)[0] for _ in range(3)]
    assert speeds[-1] > 0.92 * simulate(0.9, 0.05)[0]


@pytest.mark.parametrize("stall", [{"seconds": 1e4}, {"seconds": 1.2, "setup": 1e4}])
def test_one_stall_does_not_end_speculation(stall):
    _, policy = simulate(0, 0.2)
    policy.note(1, [1], **stall)
    assert [simulate(0.9, 0.2, policy=policy)[0] for _ in range(6)][-1] > 1.8


def test_the_time_to_record_a_first_cycle_does_not_put_off_trials():
    policy = Policy([TreeShape(depth, 1, depth + 1) for depth in range(1, 8)], 4)
    for depth in range(8):
        policy.note(depth, [1], 1000.0)
    simulate(0, 0.2, policy=policy)
    assert simulate(0.9, 0.2, policy=policy)[0] > 1.8


def test_a_tree_that_a_step_cannot_hold_gives_way_to_a_shallower_one(tmp_path, monkeypatch):
    _, flags = with_draft(tmp_path, noise=0)
    monkeypatch.setattr(Policy, "_costs", lambda *_: [1.0] * 5)  # so the deepest is the best
    flags |= {"speculative_adaptive": True, "max_num_batched_tokens": 6}
    engine = open_engine(tmp_path, device="cpu", **flags)
    run(engine, [[1, 2], [3, 4]], max_tokens=31, temperature=0)
    assert engine.load().accept_length == 3


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    for family in "llama", "deepseek_v4":
        save(tiny_model(family), folder / family)
    (folder / "whisper").mkdir()
    (folder / "whisper/config.json").write_text('{"model_type": "whisper"}')
    save_file({}, folder / "whisper/model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", {"speculative_steps": 2}, "need speculative"),
        ("llama", {"speculative": "ngram", "speculative_topk": 2}, "drafts chains"),
        (
            "llama",
            {"speculative": "ngram", "speculative_steps": 2, "speculative_tokens": 5},
            "must be 3",
        ),
        ("llama", {"speculative": "mtp"}, "no MTP layer"),
        (
            "llama",
            {"speculative": "llama", "speculative_topk": 8, "speculative_steps": 6},
            "at most 32",
        ),
        (
            "llama",
            {"speculative": "llama", "speculative_topk": 2, "speculative_tokens": 20},
            "with 5 steps and a topk of 2, speculative_tokens must be from 2 to 19",
        ),
        ("llama", {"speculative": "ngram", "speculative_tokens": 1}, "must be 2"),
        ("deepseek_v4", {"speculative": "llama", "speculative_topk": 2}, "compresses its cache"),
        ("llama", {"speculative": "deepseek_v4", "speculative_topk": 2}, "compresses its cache"),
        ("llama", {"speculative": "./absent"}, "no file or folder"),
        ("llama", {"speculative": "whisper"}, "encoder cannot draft"),
        ("deepseek_v3", {"speculative": "mtp"}, r"layers\.2\.enorm.weight is missing"),
    ],
)
def test_refusals_come_before_the_models_weights(drafts, monkeypatch, family, flags, message):
    monkeypatch.chdir(drafts)
    folder = unloadable(tiny_model(family, num_nextn_predict_layers=1), drafts / "target")
    with pytest.raises(WhimbrelError, match=message):
        open_engine(folder, device="cpu", **flags)

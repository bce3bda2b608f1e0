"""A cycle of speculation is queued before the host reads the one before, and changes no bit."""

import pytest
import torch

from tests.support.drafts import RandomBlockHead, RandomHead
from tests.support.engine import open_engine, random_prompt, run, run_and_cancel_some
from tests.support.tiny import HYBRID, save, tiny_model
from whimbrel.core.errors import StepFailed
from whimbrel.core.request import Request, TokenMask
from whimbrel.core.sampling import SamplingParams
from whimbrel.runner.speculation.policy import Policy

FIXED = {"device": "cpu", "dtype": "float32", "speculative_adaptive": False}
TREE = {"speculative_steps": 3, "speculative_topk": 3, "speculative_tokens": 10}
FEW = dict.fromkeys(range(3, 9, 2), 100)  # a bias, after which a random head is often right
PROMPTS = [random_prompt(length, length) for length in (100, 30, 31, 1, 29)]


def start(folder, ahead=1, **flags):
    """An engine that pads and plans ahead as a GPU's does, and logs its steps in `events`."""
    engine = open_engine(folder, **FIXED | flags)
    engine.ops.steps_ahead, engine.ops.recorded_size = ahead, lambda count: count + count % 2
    engine.events, launch, read = [], engine._launch, engine.ops.read

    def logged_launch(plan, *more):
        wait = launch(plan, *more)
        engine.events.append("follow" if plan.slack else "cycle" if plan.tail else "plain")
        return wait

    def logged_read(tensor):
        wait = read(tensor)
        return lambda: (engine.events[-1:] == ["read"] or engine.events.append("read"), wait())[1]

    engine._launch, engine.ops.read = logged_launch, logged_read
    return engine


def draft_for(target, kind, folder):
    """Saves the model, and returns a draft that is right at times."""
    save(target, folder)
    if kind == "dflash":
        return RandomBlockHead(target, ids=torch.tensor(list(FEW))).save(folder / "head")
    if kind == "eagle3":
        head = RandomHead(target, kind)
        head.lm_head.weight.data[len(FEW) :] = 0  # its first ids are those
        return head.save(folder / "head")
    for parameter in target.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return save(target, folder / "draft")


def test_the_order_of_launches_and_reads(tmp_path):
    engine = start(save(tiny_model("llama"), tmp_path), speculative=tmp_path)
    engine.add(Request(0, PROMPTS[1], SamplingParams(max_tokens=99, temperature=0)))
    for _ in range(4):
        engine.step()
    assert engine.events == ["plain", "cycle", "read", "follow", "read", "follow", "read"]
    engine.events.clear()
    engine.add(Request(1, PROMPTS[2], SamplingParams(max_tokens=99, temperature=0)))
    for _ in range(4):  # a prefill runs beside decodes, and so must know where they are
        engine.step()
    assert engine.events == ["read", "plain", "cycle", "read", "follow", "read"]


def test_a_request_that_has_to_wait_does_not_stop_the_overlap(tmp_path):
    engine = start(save(tiny_model("llama"), tmp_path), speculative=tmp_path, max_num_seqs=1)
    run(engine, PROMPTS[1:3], max_tokens=41, temperature=0)
    assert engine.events.count("cycle") == 2 and engine.events.count("follow") >= 14


@pytest.mark.parametrize("draft", ["ngram", "hybrid", "constraint"])
def test_cycles_that_need_the_host_are_read_at_once(tmp_path, draft):
    save(tiny_model(HYBRID if draft == "hybrid" else "llama"), tmp_path)
    engine = start(tmp_path, speculative=draft if draft == "ngram" else tmp_path)
    masks = (TokenMask([3], only=False),) * (draft == "constraint")
    run(engine, PROMPTS[:2], masks, max_tokens=20, temperature=0, logit_bias=FEW)
    cycles = [index for index, event in enumerate(engine.events) if event == "cycle"]
    assert cycles and {engine.events[i + side] for i in cycles for side in (-1, 1)} == {"read"}


@pytest.mark.parametrize(
    ("family", "kind", "flags"),
    [
        ("llama", "eagle3", {}),
        ("llama", "dflash", {"speculative_adaptive": True}),
        ("gemma4_text", "copy", {}),
        ("deepseek_v4", "copy", {}),
        (HYBRID, "dflash", {}),
        (HYBRID, "dflash", {"prefix_cache": False}),
    ],
    ids=str,
)
def test_the_same_bits_amid_hits_preemption_and_cancellation(
    tmp_path, monkeypatch, family, kind, flags
):
    depths = iter([5, 5, 1, 4, 0, 0, 2, 5, 3, 1, 1, 0] * 999)
    monkeypatch.setattr(Policy, "depth", lambda *_: next(depths))
    target = tiny_model(family, **({"num_hidden_layers": 3} if family == "llama" else {}))
    draft, sizes = draft_for(target, kind, tmp_path), {"max_num_batched_tokens": 50}
    sizes["max_total_tokens"] = 256 if family != "deepseek_v4" else None
    engine, plain = start(tmp_path, speculative=draft, **sizes, **flags), start(tmp_path, 0)
    params = {"max_tokens": 80, "seed": 1, "logprobs": 2, "frequency_penalty": 0.3}
    params |= {"temperature": 0.3} if kind == "copy" else {"logit_bias": FEW}
    answers, cancelled = run_and_cancel_some(engine, PROMPTS * 2, **params)
    for id, expected in enumerate(run(plain, PROMPTS, **params) * 2):
        count = len(answers[id].tokens) if id in cancelled else None
        assert answers[id].logprobs == expected.logprobs[:count]
    load = engine.load()
    assert cancelled and (load.preemptions or family == "deepseek_v4") and not load.pages_in_use
    assert engine.events.count("follow") > 20 and load.accept_length > 1.1

    turns = [[*prompt, *answer.tokens, 7] for prompt, answer in zip(PROMPTS, answers, strict=False)]
    (first,) = run(engine, turns[3:4], **params | {"max_tokens": 60})
    again = [[*turns[3], *first.tokens, 7]]  # which hits the pages, or the snapshot, of an answer
    (second,) = run(engine, again, **params | {"max_tokens": 4})
    assert second == run(plain, again, **params | {"max_tokens": 4})[0]
    assert second.cached_tokens == 128 * flags.get("prefix_cache", True)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("copy", TREE), ("copy", {}), ("eagle3", {}), ("eagle3", TREE), ("dflash", {})],
    ids=str,
)
def test_the_drafts_are_those_of_cycles_that_wait(tmp_path, kind, flags):
    """A draft that read a wrong token or place would change no answer."""
    family, sizes = ("gemma4_text", {}) if kind == "copy" else ("llama", {"num_hidden_layers": 3})
    draft = draft_for(tiny_model(family, **sizes), kind, tmp_path)
    flags = flags | {"speculative": draft, "speculative_adaptive": True}
    params = {"max_tokens": 70, "temperature": 0, "logit_bias": None if kind == "copy" else FEW}

    def drafts(ahead):
        engine, trees, rows = start(tmp_path, ahead, **flags), [], []
        engine._speculator._policy.depth = lambda *_: [3, 1, 3, 2][len(trees) % 4]
        drafter = engine._speculator._drafter
        draft_tree, catch_up = drafter.draft, drafter._catch_up
        drafter.draft = lambda *it: (draft_tree(*it), trees.append(it[1].scores[:2].tolist()))
        drafter._catch_up = lambda *it: (catch_up(*it), rows.append(it[2] - it[1]))
        answers = run(engine, PROMPTS[:2], **params)
        assert engine.load().accept_length > 1.1 and not (ahead and any(rows[2:]))
        return answers, trees[:15]

    assert drafts(1) == drafts(0)


def test_the_cycle_after_a_requests_end_is_not_counted(tmp_path):
    folder, loads = save(tiny_model("llama"), tmp_path), []
    for ahead in 0, 1:
        engine = start(folder, ahead, speculative=folder)
        run(engine, PROMPTS[1:2], max_tokens=14, temperature=0)
        loads.append((engine.load().verified, engine.load().accepted))
    assert loads[0] == loads[1] and engine.events.count("follow") == loads[0][0]


def test_a_run_that_crosses_an_end(tmp_path, monkeypatch):
    monkeypatch.setattr("whimbrel.layers.tables._STRIDE", 1)  # the end of RoPE's filled rows too
    plain = start(save(tiny_model("llama"), tmp_path), 0, max_model_len=40)
    engine = start(tmp_path, speculative=tmp_path, max_model_len=40)
    prompt, params = [random_prompt(5)], {"temperature": 0, "logprobs": 1}
    whole = run(plain, prompt, max_tokens=None, **params)[0].tokens
    ends = [{"max_tokens": count} for count in (None, *range(1, 14))]
    for end in ends + [{"stop_token_ids": [token]} for token in whole[:13]]:
        assert run(engine, prompt, **end, **params) == run(plain, prompt, **end, **params)
    assert "follow" in engine.events


def test_requests_outlive_a_cycle_that_fails_while_another_is_in_flight(tmp_path, monkeypatch):
    engine = start(save(tiny_model("llama"), tmp_path), speculative=tmp_path)
    params, tokens = {"max_tokens": 40, "seed": 0, "frequency_penalty": 1}, ([], [])
    for id in range(2):
        engine.add(Request(id, PROMPTS[id], SamplingParams(**params)))
    has_failed = False
    while engine.busy:
        if "follow" in engine.events and not has_failed:
            with monkeypatch.context() as patch, pytest.raises(StepFailed):
                patch.setattr(engine._speculator, "_collect", lambda *_: 1 / 0)
                has_failed = True
                engine.step()
        for output in engine.step():
            tokens[output.request_id].extend(output.tokens)
    assert has_failed
    assert list(tokens) == [it.tokens for it in run(start(tmp_path, 0), PROMPTS[:2], **params)]

"""An exception in a step fails the requests that caused it, and no others."""

from collections import defaultdict
from operator import add
from unittest.mock import Mock, patch

import pytest

from tests.support import toy
from tests.support.engine import open_engine, run
from whimbrel.core.errors import StepFailed
from whimbrel.core.request import Request, TokenMask
from whimbrel.core.sampling import SamplingParams

PARAMS = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(params=[0, 1], ids=["step by step", "planned ahead as on a GPU"])
def engine(request, tmp_path):
    engine = open_engine(toy.babbler(tmp_path), device="cpu", threads=1, max_num_seqs=4)
    engine.ops.steps_ahead = request.param
    return engine


def run_with_faults(engine, stage, fails, requests):
    """Add one request before each step. Return all tokens by request, and the failed requests."""
    launch, failing = engine._runner.launch, Mock(side_effect=MemoryError("no\nroom"))

    def faulty(plan, masks):
        wait = launch(plan, masks)
        return wait if not fails(plan) else failing() if stage == "launch" else failing

    tokens, failed = defaultdict(list), []
    with patch.object(engine._runner, "launch", faulty):
        while requests or engine.busy:
            for request in requests.pop(0) if requests else ():
                engine.add(request)
            try:
                for output in engine.step():
                    tokens[output.request_id] += output.tokens
            except StepFailed as failure:
                assert str(failure).endswith("MemoryError: no room")
                failed += failure.request_ids
    assert engine.load().pages_in_use == 0 and not engine._constraints
    return tokens, failed


@pytest.mark.parametrize("stage", ["launch", "wait"])
@pytest.mark.parametrize("culprit", [-1, -2, -3], ids=["a decode", "a prefill", "another prefill"])
def test_only_the_cause_of_a_failed_step_fails(engine, stage, culprit):
    prompts, masks = {-1: [1, 2], -2: [3, 4], -3: [5, 6], -4: [7]}, (TokenMask([5], only=False),)
    alone = {id: run(engine, [each], masks, **PARAMS)[0].tokens for id, each in prompts.items()}
    params = SamplingParams(**PARAMS)
    a, b, c, d = (Request(id, each, params, mask_schedule=masks) for id, each in prompts.items())

    def fails(plan):
        ends = map(add, plan.chunks.starts, plan.chunks.lengths)
        reached = {request.id: end for request, end in zip(plan.requests, ends, strict=True)}
        return reached.get(culprit, 0) > (7 if culprit == -1 else 0)

    tokens, failed = run_with_faults(engine, stage, fails, [[a, d], [], [b, c]])
    assert failed == [culprit]
    assert all(tokens[id] == alone[id] for id in prompts if id != culprit)


def test_a_fault_that_never_ends_fails_every_request(engine):
    requests = [Request(-id, [id, id], SamplingParams(**PARAMS)) for id in range(1, 7)]
    tokens, failed = run_with_faults(engine, "launch", lambda _: True, [requests])
    assert sorted(failed) == list(range(-6, 0)) and not tokens


def test_a_lost_device_is_not_a_failed_step(engine):
    engine.add(Request(-1, [1], SamplingParams(**PARAMS)))
    lost = Mock(side_effect=RuntimeError("an illegal memory access"))
    with patch.object(engine.ops, "read", lost), pytest.raises(RuntimeError, match="illegal"):
        engine.step()
